//! The gRPC API.

use tonic::{Request, Response, Status};
use ullage_proto::reporter::{
    ListPluginsRequest, ListPluginsResponse, reporter_service_server::ReporterService,
};

use crate::board::Board;

pub(crate) struct Service(pub(crate) Board);

#[tonic::async_trait]
impl ReporterService for Service {
    async fn list_plugins(
        &self,
        _: Request<ListPluginsRequest>,
    ) -> Result<Response<ListPluginsResponse>, Status> {
        Ok(Response::new(ListPluginsResponse { plugins: self.0.plugins() }))
    }
}
