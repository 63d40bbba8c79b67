//! Finds the leading cache, and works for it for as long as it leads.

use std::{collections::VecDeque, time::Duration};

use futures::{FutureExt, StreamExt, future::select_all, stream::FuturesOrdered};
use prost::Message;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;
use ullage_mesh::{Addr, Fatal, Mesh, Pending, Retry, Role, causes, long_lived};
use ullage_proto::cache::{
    Hello, SchedulerSettings, WorkRequest, WorkResponse, cache_service_client::CacheServiceClient,
    work_response::Greeting,
};

use crate::worker::Worker;

/// How many undecided units this scheduler takes at once.
const WINDOW: u32 = 128;
/// A request is closed once it is this large. The largest decision then still fits in a message.
const BATCH_BYTES: usize = 512 << 10;
const GREETING_DEADLINE: Duration = Duration::from_secs(2);
const WATCH_DEADLINE: Duration = Duration::from_secs(5);
/// A leader speaks every second. A Unix socket has no keepalive to tell of one that is frozen.
const MAX_SILENCE: Duration = Duration::from_secs(4);
const MAX_BACKOFF: Duration = Duration::from_millis(500);
const AWAITED: &str = "a leading cache";

/// An open work stream to the leader.
struct Link {
    leader: Addr,
    client: CacheServiceClient<ullage_mesh::Channel>,
    term: u64,
    requests: mpsc::Sender<WorkRequest>,
    responses: Streaming<WorkResponse>,
}

enum Greeted {
    Welcome(Box<Link>),
    Redirect(Addr),
}

pub(crate) fn run(
    mesh: Mesh,
    caches: Vec<Addr>,
    settings: SchedulerSettings,
    mut worker: Worker,
) -> impl Future<Output = ()> {
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "localhost".into());
    let hello =
        Hello { name: format!("{host}/{}", std::process::id()), window: WINDOW, settings: Some(settings) };
    let mut unready = Some(mesh.pending(AWAITED));
    let mut retry = Retry::new("working for the leading cache", MAX_BACKOFF);
    async move {
        // The cache that pointed the way to it may be gone by the next time.
        let mut last_leader = None;
        loop {
            // All at once, because a frozen cache takes its time not to answer.
            let known = caches.iter().chain(last_leader.iter().filter(|leader| !caches.contains(leader)));
            let link = select_all(known.map(|addr| Box::pin(keep_asking(&mesh, addr, &hello)))).await.0;
            let began = Instant::now();
            last_leader = Some(link.leader.clone());
            let Err(error) = work(link, &mut worker, &mut unready).await;
            unready = Some(mesh.pending(AWAITED));
            if began.elapsed() > MAX_BACKOFF {
                retry.succeeded();
            }
            retry.failed(&causes(&*error)).await;
        }
    }
}

async fn keep_asking(mesh: &Mesh, addr: &Addr, hello: &Hello) -> Link {
    let mut retry = Retry::new(format!("asking {addr} for work"), MAX_BACKOFF);
    loop {
        match find_leader(mesh, addr, hello).await {
            Ok(link) => return link,
            Err(error) => retry.failed(&causes(&*error)).await,
        }
    }
}

async fn find_leader(mesh: &Mesh, addr: &Addr, hello: &Hello) -> Result<Link, Fatal> {
    let leader = match greet(mesh, addr, hello).await? {
        Greeted::Welcome(link) => return Ok(*link),
        Greeted::Redirect(leader) => leader,
    };
    match greet(mesh, &leader, hello).await {
        Ok(Greeted::Welcome(link)) => Ok(*link),
        Ok(Greeted::Redirect(_)) => Err(format!("it says that {leader} leads, which does not yet").into()),
        Err(error) => Err(format!("it says that {leader} leads: {}", causes(&*error)).into()),
    }
}

async fn greet(mesh: &Mesh, addr: &Addr, hello: &Hello) -> Result<Greeted, Fatal> {
    let mut client = CacheServiceClient::new(mesh.channel(addr, Role::Cache)?);
    // There is never more to send than one request for each unit in the window.
    let (requests, outgoing) = mpsc::channel(WINDOW as usize + 1);
    requests.try_send(WorkRequest { hello: Some(hello.clone()), decisions: Vec::new() })?;
    let opening = async {
        let mut responses = client.work(long_lived(ReceiverStream::new(outgoing))).await?.into_inner();
        responses.message().await.map(|first| (first.and_then(|first| first.greeting), responses))
    };
    let (greeting, responses) =
        timeout(GREETING_DEADLINE, opening).await.map_err(|_| "it does not answer")??;
    Ok(match greeting.ok_or("it sent no greeting")? {
        Greeting::Redirect(redirect) => Greeted::Redirect(redirect.address.parse()?),
        Greeting::Welcome(welcome) => {
            tracing::info!(cache = %addr, term = welcome.term, "found the leading cache");
            Greeted::Welcome(Box::new(Link {
                leader: addr.clone(),
                client,
                term: welcome.term,
                requests,
                responses,
            }))
        }
    })
}

async fn work(
    mut link: Link,
    worker: &mut Worker,
    unready: &mut Option<Pending>,
) -> Result<std::convert::Infallible, Fatal> {
    timeout(WATCH_DEADLINE, worker.mirror.follow(&mut link.client))
        .await
        .map_err(|_| "its watch does not answer")??;
    let (mut assignments, mut heard) = (VecDeque::new(), Instant::now());
    // Units are decided in the order that they came, which is the queue's, however the plugins answer.
    let (mut asked, mut advised) = (FuturesOrdered::new(), Vec::new());
    loop {
        if worker.mirror.cursor().is_some() {
            *unready = None;
        }
        tokio::select! {
            biased;
            response = link.responses.message() => {
                let response = response?.ok_or("the cache ended the work stream")?;
                response.verdicts.into_iter().for_each(|verdict| worker.hear(verdict));
                assignments.extend(response.assignments);
                heard = Instant::now();
            }
            advanced = worker.mirror.advance() => advanced?,
            Some(answer) = asked.next() => advised.push(answer),
            () = sleep_until(heard + MAX_SILENCE) => return Err(format!("the cache said nothing for {MAX_SILENCE:?}").into()),
        }
        advised.extend(std::iter::from_fn(|| asked.next().now_or_never().flatten()));
        while worker.max_asked().is_none_or(|most| asked.len() < most)
            && let Some(assignment) =
                assignments.pop_front_if(|next| worker.mirror.has_reached(next.cursor.unwrap_or_default()))
        {
            match worker.max_asked() {
                Some(_) => asked.push_back(worker.ask(assignment)),
                None => advised.push((assignment, Vec::new())),
            }
        }
        let (mut request, mut bytes) = (WorkRequest::default(), 0);
        for (assignment, advice) in advised.drain(..) {
            let decision = worker.decide(link.term, assignment, advice)?;
            bytes += decision.encoded_len();
            request.decisions.push(decision);
            if bytes >= BATCH_BYTES {
                timeout(MAX_SILENCE, link.requests.send(std::mem::take(&mut request))).await??;
                bytes = 0;
            }
        }
        if !request.decisions.is_empty() {
            timeout(MAX_SILENCE, link.requests.send(request)).await??;
        }
    }
}
