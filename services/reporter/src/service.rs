//! The gRPC API.

use std::time::Duration;

use tonic::{Request, Response, Status};
use ullage_proto::reporter::{reporter_service_server::ReporterService, *};

use crate::{schema::names, store::ReportStore};

const MIN_TTL: Duration = Duration::from_secs(1);
pub(crate) const MAX_TTL: Duration = Duration::from_secs(3600);

pub(crate) struct Service(pub(crate) ReportStore);

#[tonic::async_trait]
impl ReporterService for Service {
    async fn list_plugins(
        &self,
        _: Request<ListPluginsRequest>,
    ) -> Result<Response<ListPluginsResponse>, Status> {
        Ok(Response::new(self.0.subscribe().borrow().describe()))
    }

    async fn push_contents(
        &self,
        request: Request<PushContentsRequest>,
    ) -> Result<Response<PushContentsResponse>, Status> {
        let PushContentsRequest { source, content, ttl } = request.into_inner();
        names::plugin(&source).map_err(|why| Status::invalid_argument(format!("the source's name {why}")))?;
        let ttl = match ttl {
            None => self.0.grace().clamp(MIN_TTL, MAX_TTL),
            Some(ttl) => {
                let ttl = Duration::try_from(ttl).ok().filter(|ttl| (MIN_TTL..=MAX_TTL).contains(ttl));
                ttl.ok_or_else(|| Status::invalid_argument("the ttl must be from 1 s to 1 h"))?
            }
        };
        self.0.push(source.into(), &content, ttl).await.map(Response::new)
    }
}
