//! The built-in plugin: the machine's properties, from the informer.

use std::time::Duration;

use serde_json::json;
use ullage_mesh::{Channel, Retry, causes};
use ullage_proto::{
    informer::{GetNodeTopoRequest, Topology, informer_service_client::InformerServiceClient},
    plugin::{FieldType, GetReportContentResponse, ReportContent, ReportField},
};

use crate::board::Board;

const NAME: &str = "ullage-system";
/// CPUs and memory rarely come and go.
const PERIOD: Duration = Duration::from_secs(60);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

pub(crate) async fn report(mut informer: InformerServiceClient<Channel>, board: Board) {
    let voice = board.voice(NAME);
    let mut retry = Retry::new("reading the topology from the informer", MAX_BACKOFF);
    loop {
        match informer.get_node_topo(GetNodeTopoRequest {}).await {
            Ok(topology) => {
                retry.succeeded();
                voice.report(&properties(&topology.into_inner().topology.unwrap_or_default()));
                tokio::time::sleep(PERIOD).await;
            }
            Err(status) => {
                voice.fail(&causes(&status));
                retry.failed(&causes(&status)).await;
            }
        }
    }
}

fn properties(topology: &Topology) -> GetReportContentResponse {
    let quantities = [
        ("cpu", topology.cpus.len() as i64),
        ("memory", topology.memory_bytes),
        ("numa", topology.numa_nodes.len() as i64),
    ];
    let value =
        json!(quantities.map(|(name, quantity)| json!({"propertyName": name, "propertyQuantity": quantity})));
    let (field_type, field_name) = (FieldType::Spec.into(), "NodeResourceProperties".into());
    let field = ReportField { field_type, field_name, value: value.to_string().into_bytes() };
    GetReportContentResponse {
        content: vec![ReportContent::for_cnr(vec![field])],
        traceparent: String::new(),
    }
}
