//! Unit plugins in other processes.
//!
//! Each plugin is called once for each unit, before the engine runs. Calls for several units are in flight at once, so
//! a slow plugin costs latency but little throughput.

mod sent_nodes;
mod settings;
mod stream;

use std::time::Duration;

use futures::future::join_all;
use prometheus_client::metrics::{counter::Counter, family::Family};
use tokio::time::Instant;
use ullage_engine::{Advice, NodeSet, Refusal};
use ullage_mesh::{Channel, Fatal, Mesh, Role, Span, clip};
use ullage_mirror::Wire;
use ullage_model::Cluster;
use ullage_proto::{
    cache::Unit,
    unit_plugin::{self as pb, unit_plugin_service_client::UnitPluginServiceClient},
};

use self::{
    settings::{FailurePolicy, Settings},
    stream::Stream,
};

const MAX_DOMAINS: usize = 256;
/// For this long after a stream has failed, units get the failure policy without a wait.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

type Calls = Family<[(&'static str, String); 2], Counter>;

/// A remote plugin, as it is configured.
pub(crate) struct Plugin {
    pub(crate) name: String,
    pub(crate) settings: Settings,
    pub(crate) args_json: String,
}

/// The clients of all remote plugins, in the order of the configuration.
pub(crate) struct Remotes(Vec<Remote>);

struct Remote {
    plugin: Plugin,
    client: UnitPluginServiceClient<Channel>,
    stream: Option<Stream>,
    calls: Calls,
}

impl Remotes {
    pub(crate) fn new(mesh: &Mesh, plugins: Vec<Plugin>) -> Result<Self, Fatal> {
        let calls =
            mesh.metric("scheduler_plugin_questions", "Questions to remote unit plugins", Calls::default());
        let remote = |plugin: Plugin| {
            let channel = mesh.channel(&plugin.settings.address, Role::UnitPlugin);
            let channel = channel.map_err(|error| format!("unit plugin {:?}: {error}", plugin.name))?;
            Ok(Remote {
                plugin,
                client: UnitPluginServiceClient::new(channel),
                stream: None,
                calls: calls.clone(),
            })
        };
        plugins.into_iter().map(remote).collect::<Result<_, _>>().map(Self)
    }

    /// How many units may have calls in flight at once. `None` if there are no remote plugins.
    pub(crate) fn max_in_flight(&self) -> Option<usize> {
        self.0.iter().map(|remote| remote.plugin.settings.max_in_flight.into()).min()
    }

    /// Sends the unit to every plugin now. The advice is in the order of the plugins.
    pub(crate) fn ask(
        &mut self,
        unit: &Unit,
        cluster: &Cluster,
        parent: &Span,
    ) -> impl Future<Output = Vec<Advice>> + use<> {
        join_all(Vec::from_iter(self.0.iter_mut().map(|remote| remote.ask(unit, cluster, parent))))
    }
}

impl Remote {
    fn ask(&mut self, unit: &Unit, cluster: &Cluster, parent: &Span) -> impl Future<Output = Advice> + use<> {
        let Plugin { name, settings, args_json } = &self.plugin;
        let span = parent.child("scheduler.ask");
        span.set("ullage.plugin", || name.clone());
        self.stream.take_if(|stream| {
            stream.failed_at().is_some_and(|at| at + PAUSE_AFTER_FAILURE <= Instant::now())
        });
        let stream = self.stream.get_or_insert_with(|| Stream::open(name, self.client.clone(), args_json));
        let answer = stream.ask(unit, span.traceparent(), cluster, settings.timeout);

        let name = name.clone();
        let policy = settings.failure_policy;
        let calls = self.calls.clone();
        async move {
            let advice = answer.await.and_then(advice).inspect_err(|why| span.fail(why));
            let outcome = match &advice {
                Ok(Advice { refusal: None, .. }) => "answered",
                Ok(_) => "refused",
                Err(_) => "failed",
            };
            calls.get_or_create(&[("plugin", name), ("outcome", outcome.into())]).inc();
            advice.unwrap_or_else(|why| Advice {
                refusal: (policy == FailurePolicy::Fail).then(|| Refusal::Failed(clip(&why))),
                ..Advice::default()
            })
        }
    }
}

fn advice(answer: pb::AdviseResponse) -> Result<Advice, String> {
    if answer.domains.len() > MAX_DOMAINS {
        return Err(format!("its answer has more than {MAX_DOMAINS} domains"));
    }
    let domain =
        |domain: pb::Domain| Ok((clip(&domain.name).into(), domain.nodes.map(node_set).transpose()?));
    Ok(Advice {
        refusal: (!answer.refusal.is_empty()).then(|| Refusal::Refused(clip(&answer.refusal))),
        located: answer.located.map(node_set).transpose()?,
        domains: answer.domains.into_iter().map(domain).collect::<Result<_, String>>()?,
    })
}

fn node_set(set: pb::NodeSet) -> Result<NodeSet, String> {
    let selector = set.selector.map(Wire::from_wire).transpose().map_err(|error| error.to_string())?;
    Ok(NodeSet { names: set.names.into_iter().map(Into::into).collect(), selector })
}
