//! The gRPC API.

use std::time::Duration;

use futures::FutureExt;
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use ullage_mesh::{Mesh, ResponseStream, Role};
use ullage_proto::cache::{
    GetNodeRequest, GetNodeResponse, GetStatusRequest, GetStatusResponse, GetUnitRequest, GetUnitResponse,
    ListNodesRequest, ListNodesResponse, ListQueuesRequest, ListQueuesResponse, ListUnitsRequest,
    ListUnitsResponse, WatchRequest, WatchResponse, WorkRequest, WorkResponse,
    cache_service_server::CacheService, queue_service_server::QueueService,
};

use crate::{
    dispatch::MAX_WINDOW,
    feed::{BATCH_BYTES, Feed},
    input::{Inbox, Input, Query, Reply, SchedulerId},
};

/// Enough for a full window of assignments and their verdicts, each in a message of its own.
pub(crate) const OUTBOX_LEN: usize = 4 * MAX_WINDOW as usize;
const HELLO_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Service {
    pub(crate) mesh: Mesh,
    pub(crate) inbox: Inbox,
    pub(crate) feed: Feed,
    pub(crate) takes_work: bool,
}

/// Sends the actor an input, and waits for its reply.
async fn ask<T>(inbox: &Inbox, input: impl FnOnce(Reply<T>) -> Input) -> Result<T, Status> {
    let (reply, answer) = oneshot::channel();
    // If the actor has stopped, the reply's sender is dropped with the input.
    let _ = inbox.send(input(reply)).await;
    answer.await.unwrap_or_else(|_| Err(Status::unavailable("the cache is stopping")))
}

impl Service {
    async fn query<T>(&self, query: impl FnOnce(Reply<T>) -> Query) -> Result<T, Status> {
        ask(&self.inbox, |reply| Input::Query(query(reply))).await
    }
}

#[tonic::async_trait]
impl CacheService for Service {
    type WatchStream = ResponseStream<WatchResponse>;
    type WorkStream = ResponseStream<WorkResponse>;

    async fn watch(&self, request: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        Ok(match request.into_inner().resume_from.filter(|&cursor| self.feed.can_resume(cursor)) {
            Some(cursor) => self.mesh.respond(self.feed.changes_after(cursor)),
            None => self.mesh.respond(self.feed.starting_with(self.query(Query::Snapshot).await?)),
        })
    }

    async fn get_node(&self, request: Request<GetNodeRequest>) -> Result<Response<GetNodeResponse>, Status> {
        let name = request.into_inner().name;
        self.query(|reply| Query::Node { name, reply }).await.map(Response::new)
    }

    async fn list_nodes(
        &self,
        request: Request<ListNodesRequest>,
    ) -> Result<Response<ListNodesResponse>, Status> {
        let after = request.into_inner().page_token;
        self.query(|reply| Query::Nodes { after, reply }).await.map(Response::new)
    }

    async fn get_status(&self, _: Request<GetStatusRequest>) -> Result<Response<GetStatusResponse>, Status> {
        self.query(Query::Status).await.map(Response::new)
    }

    async fn list_units(
        &self,
        request: Request<ListUnitsRequest>,
    ) -> Result<Response<ListUnitsResponse>, Status> {
        self.query(|reply| Query::Units(request.into_inner(), reply)).await.map(Response::new)
    }

    async fn get_unit(&self, request: Request<GetUnitRequest>) -> Result<Response<GetUnitResponse>, Status> {
        self.query(|reply| Query::Unit(request.into_inner(), reply)).await.map(Response::new)
    }

    async fn work(
        &self,
        request: Request<Streaming<WorkRequest>>,
    ) -> Result<Response<Self::WorkStream>, Status> {
        if !self.takes_work {
            return Err(Status::permission_denied(
                "this listener is read-only; schedulers use the cache's --listen",
            ));
        }
        ullage_mesh::require_peer(&request, Role::Scheduler)?;
        let mut requests = request.into_inner();
        let first = tokio::time::timeout(HELLO_DEADLINE, requests.message()).await.unwrap_or(Ok(None))?;
        let hello =
            first.and_then(|first| first.hello).filter(|hello| (1..=MAX_WINDOW).contains(&hello.window));
        let hello = hello.ok_or_else(|| {
            Status::invalid_argument(format!(
                "the first request must be a hello with a window of 1 to {MAX_WINDOW}"
            ))
        })?;
        let (outbox, responses) = mpsc::channel(OUTBOX_LEN);
        if let Some(id) = ask(&self.inbox, |reply| Input::Join(hello.into(), outbox, reply)).await? {
            self.mesh.spawn(forward_decisions(id, requests, self.inbox.clone()));
        }
        Ok(self.mesh.respond(ReceiverStream::new(responses)))
    }
}

#[tonic::async_trait]
impl QueueService for Service {
    async fn list_queues(
        &self,
        request: Request<ListQueuesRequest>,
    ) -> Result<Response<ListQueuesResponse>, Status> {
        let after = request.into_inner().page_token;
        self.query(|reply| Query::Queues { after, reply }).await.map(Response::new)
    }
}

/// One batch at a time, so that a scheduler that floods cannot fill the inbox with large ones.
async fn forward_decisions(id: SchedulerId, mut requests: Streaming<WorkRequest>, inbox: Inbox) {
    let mut is_open = true;
    while is_open && let Ok(Some(mut batch)) = requests.message().await {
        let mut bytes = batch.encoded_len();
        while is_open
            && bytes < BATCH_BYTES
            && let Some(next) = requests.message().now_or_never()
        {
            let next = next.ok().flatten();
            is_open = next.is_some();
            bytes += next.as_ref().map_or(0, |request| request.encoded_len().max(1));
            batch.decisions.extend(next.into_iter().flat_map(|request| request.decisions));
        }
        let _ = ask(&inbox, |reply| Input::Decisions(id, batch.decisions, Some(reply))).await;
    }
    let _ = inbox.send(Input::Leave(id)).await;
}
