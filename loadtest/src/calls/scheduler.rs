//! A fake cache, which keeps one scheduler busy with single pods.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, PoisonError},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::{net::UnixListener, sync::mpsc, time::timeout};
use tokio_stream::wrappers::{UnboundedReceiverStream, UnixListenerStream};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, Streaming, transport::Server};
use ullage_mirror::Wire;
use ullage_model::{self as model, Change};
use ullage_proto::cache::{
    cache_service_server::{CacheService, CacheServiceServer},
    decision::Outcome,
    work_response::Greeting,
    *,
};
use ullage_sandbox::Sandbox;

use super::{CallOptions, Rate, TIMEOUT};
use crate::{
    Launcher,
    service::{Service, address},
};

const CURSOR: Option<Cursor> = Some(Cursor { incarnation: 1, sequence: 1 });
/// The scheduler keeps every pod that it has placed, so its memory bounds the run.
const MAX_UNITS: u64 = 500_000;

type Reply<T> = Result<Response<T>, Status>;
type Responses<T> = BoxStream<'static, Result<T, Status>>;
type WorkStreams = (Streaming<WorkRequest>, mpsc::UnboundedSender<WorkResponse>);

struct FakeCache {
    nodes: u32,
    streams: Mutex<Option<tokio::sync::oneshot::Sender<WorkStreams>>>,
}

#[tonic::async_trait]
impl CacheService for FakeCache {
    type WatchStream = Responses<WatchResponse>;
    type WorkStream = Responses<WorkResponse>;

    async fn watch(&self, _: Request<WatchRequest>) -> Reply<Self::WatchStream> {
        let nodes = self.nodes;
        let chunk = move |index: u32| {
            let name = format!("n{index}").into();
            let allocatable = [("cpu", 1 << 40), ("pods", 1 << 20)].into();
            let changes =
                vec![Change::Node(model::Node { name, allocatable, ..Default::default() }.into()).to_wire()];
            let cursor = if index + 1 == nodes { CURSOR } else { None };
            Ok(WatchResponse { reset: index == 0, changes, cursor })
        };
        Ok(Response::new(stream::iter(0..nodes).map(chunk).chain(stream::pending()).boxed()))
    }

    async fn work(&self, request: Request<Streaming<WorkRequest>>) -> Reply<Self::WorkStream> {
        let (sender, responses) = mpsc::unbounded_channel();
        let streams = self.streams.lock().unwrap_or_else(PoisonError::into_inner).take();
        let _ =
            streams.ok_or_else(|| Status::aborted("the run is over"))?.send((request.into_inner(), sender));
        Ok(Response::new(UnboundedReceiverStream::new(responses).map(Ok).boxed()))
    }

    async fn get_node(&self, _: Request<GetNodeRequest>) -> Reply<GetNodeResponse> {
        Err(Status::unimplemented("a scheduler does not look nodes up"))
    }

    async fn get_status(&self, _: Request<GetStatusRequest>) -> Reply<GetStatusResponse> {
        Err(Status::unimplemented("a scheduler does not ask for a status"))
    }

    async fn get_unit(&self, _: Request<GetUnitRequest>) -> Reply<GetUnitResponse> {
        Err(Status::unimplemented("a scheduler does not look units up"))
    }

    async fn list_units(&self, _: Request<ListUnitsRequest>) -> Reply<ListUnitsResponse> {
        Err(Status::unimplemented("a scheduler does not list units"))
    }

    async fn list_nodes(&self, _: Request<ListNodesRequest>) -> Reply<ListNodesResponse> {
        Err(Status::unimplemented("a scheduler does not look nodes up"))
    }
}

pub(super) async fn rate(sandbox: &Sandbox, launcher: &Launcher, options: CallOptions) -> Result<Rate> {
    let (streams, connected) = tokio::sync::oneshot::channel();
    let fake_cache =
        CacheServiceServer::new(FakeCache { nodes: options.nodes, streams: Some(streams).into() });
    let incoming = UnixListenerStream::new(UnixListener::bind(sandbox.dir().join("fake-cache.sock"))?);
    let _server =
        AbortOnDropHandle::new(tokio::spawn(Server::builder().serve_with_incoming(fake_cache, incoming)));
    let service = Service::start(
        sandbox,
        launcher,
        "scheduler",
        &["scheduler", "--cache", &address(sandbox, "fake-cache")],
    )?;
    let (mut requests, responses) =
        timeout(TIMEOUT, connected).await.context("the scheduler did not ask for work")??;
    responses.send(WorkResponse {
        greeting: Some(Greeting::Welcome(Welcome { term: 1 })),
        ..Default::default()
    })?;

    let spec = Arc::new(model::SchedulingSpec {
        requests: [("cpu", 100), ("pods", 1)].into(),
        ..Default::default()
    });
    let mut numbers = 0..MAX_UNITS;
    let mut decide = async |duration| {
        let start = Instant::now();
        let mut sent = VecDeque::new();
        let mut times = Vec::new();
        let mut verdicts = Vec::new();
        loop {
            let is_on = start.elapsed() < duration || times.is_empty() && sent.is_empty();
            let free_slots = if is_on { usize::from(options.concurrency) - sent.len() } else { 0 };
            let assignments =
                Vec::from_iter(numbers.by_ref().take(free_slots).map(|number| assignment(number, &spec)));
            sent.extend(assignments.iter().map(|_| Instant::now()));
            responses.send(WorkResponse {
                assignments,
                verdicts: std::mem::take(&mut verdicts),
                greeting: None,
                ..WorkResponse::default()
            })?;
            if sent.is_empty() {
                return Ok(times);
            }
            for decision in
                timeout(TIMEOUT, requests.message()).await??.context("the scheduler left")?.decisions
            {
                ensure!(
                    matches!(decision.outcome, Some(Outcome::Place(_))),
                    "the scheduler did not place a pod"
                );
                times.extend(sent.pop_front().map(|at| at.elapsed()));
                verdicts.push(Verdict { id: decision.id, refusal: None });
            }
        }
    };
    // The first decisions wait for the snapshot.
    decide(Default::default()).await?;
    Rate::of("scheduler Work, one unit", &service, decide(options.duration)).await
}

fn assignment(number: u64, spec: &Arc<model::SchedulingSpec>) -> Assignment {
    let member =
        model::Member { uid: number.to_string().into(), template: spec.clone(), ..Default::default() };
    let unit = model::Unit {
        key: format!("pod/{number}").into(),
        members: vec![member],
        needed: 1.into(),
        ..Default::default()
    };
    Assignment { unit: Some(unit.to_wire()), generation: 1, cursor: CURSOR, ..Assignment::default() }
}
