//! The gRPC API.

use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use ullage_mesh::{Mesh, ResponseStream, Role};
use ullage_proto::cache::{
    WatchRequest, WatchResponse, WorkRequest, WorkResponse, cache_service_server::CacheService,
};

use crate::{
    actor::{Inbox, Input},
    feed::Feed,
    state::{MAX_WINDOW, SchedulerId},
};

/// Enough for a full window of assignments and their verdicts, each in a message of its own.
const OUTBOX_LEN: usize = 4 * MAX_WINDOW as usize;
const HELLO_DEADLINE: Duration = Duration::from_secs(5);

pub(crate) struct Service {
    pub(crate) mesh: Mesh,
    pub(crate) inbox: Inbox,
    pub(crate) feed: Feed,
    pub(crate) takes_work: bool,
}

impl Service {
    async fn ask<T>(
        &self,
        input: impl FnOnce(oneshot::Sender<Result<T, Status>>) -> Input,
    ) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        // If the actor has stopped, the reply's sender is dropped with the input.
        let _ = self.inbox.send(input(reply)).await;
        answer.await.unwrap_or_else(|_| Err(Status::unavailable("the cache is stopping")))
    }
}

#[tonic::async_trait]
impl CacheService for Service {
    type WatchStream = ResponseStream<WatchResponse>;
    type WorkStream = ResponseStream<WorkResponse>;

    async fn watch(&self, request: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        Ok(match request.into_inner().resume_from.filter(|&cursor| self.feed.can_resume(cursor)) {
            Some(cursor) => self.mesh.respond(self.feed.changes_after(cursor)),
            None => self.mesh.respond(self.feed.starting_with(self.ask(Input::Snapshot).await?)),
        })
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
        if let Some(id) = self.ask(|reply| Input::Join { hello, outbox, reply }).await? {
            self.mesh.spawn(forward_decisions(id, requests, self.inbox.clone()));
        }
        Ok(self.mesh.respond(ReceiverStream::new(responses)))
    }
}

async fn forward_decisions(id: SchedulerId, mut requests: Streaming<WorkRequest>, inbox: Inbox) {
    while let Ok(Some(request)) = requests.message().await {
        let _ = inbox.send(Input::Decisions(id, request.decisions)).await;
    }
    let _ = inbox.send(Input::Leave(id)).await;
}
