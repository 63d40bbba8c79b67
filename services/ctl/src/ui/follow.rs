//! Follows the leading cache as a scheduler does, and answers the page from that copy. So however many pages are open,
//! and whatever they search for, the cache does the same work.

use std::time::Duration;

use anyhow::{Error, Result, ensure};
use futures::{FutureExt, future::Fuse};
use jiff::Timestamp;
use kube::Client;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, MissedTickBehavior, interval, sleep},
};
use ullage_proto::cache::GetStatusRequest;

use super::{
    backlog::Backlog,
    history::History,
    state::{State, View},
};
use crate::target::{Target, cache_error};

const PERIOD: Duration = Duration::from_secs(2);

/// What a page shows, and where its state or the cause of a failure goes.
pub(super) type Question = (View, oneshot::Sender<Result<String, String>>);

struct Follower {
    rack_label: Option<String>,
    questions: mpsc::Receiver<Question>,
    history: History,
}

pub(super) async fn run(
    target: &Target,
    kubernetes: Option<&Client>,
    rack_label: Option<String>,
    questions: mpsc::Receiver<Question>,
) {
    let mut follower = Follower { rack_label, questions, history: History::default() };
    loop {
        let Err(error) = follower.follow(target, kubernetes).await;
        let refuse = async {
            while let Some((_, reply)) = follower.questions.recv().await {
                let _ = reply.send(Err(format!("{error:#}")));
            }
        };
        tokio::select! {
            () = refuse => return,
            () = sleep(PERIOD) => {}
        }
    }
}

impl Follower {
    /// Ends when the cache fails or stops leading.
    async fn follow(
        &mut self,
        target: &Target,
        kubernetes: Option<&Client>,
    ) -> Result<std::convert::Infallible> {
        let mut cache = target.connect(kubernetes).await?;
        let mut mirror = cache.mirror().await?;
        // Lists are read only for a page that asks, and it waits for them if the last are old.
        let (mut backlog, mut waiting) = (None::<Backlog>, Vec::<Question>::new());
        let mut reading = Box::pin(Fuse::terminated());
        let (mut is_reading, mut ticks) = (false, interval(PERIOD));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                advanced = mirror.advance() => advanced?,
                _ = ticks.tick() => {
                    cache.status = cache.client.get_status(GetStatusRequest {}).await.map_err(cache_error)?.into_inner();
                    ensure!(cache.status.term.is_some(), "the cache at {} does not lead", cache.location);
                    self.history.record(mirror.cluster(), &cache.status, Timestamp::now());
                }
                read = &mut reading => {
                    let read: Result<Backlog, Error> = read;
                    (backlog, is_reading) = (Some(read?), false);
                }
                Some(question) = self.questions.recv() => {
                    waiting.retain(|(_, reply)| !reply.is_closed());
                    waiting.push(question);
                    if !is_reading && backlog.as_ref().is_none_or(|it| it.is_due(Instant::now())) {
                        mirror.set_date(Timestamp::now().into());
                        reading.set(Backlog::read(cache.clone(), mirror.copy()).fuse());
                        is_reading = true;
                    }
                }
            }
            let Some(backlog) = backlog.as_ref().filter(|it| !is_reading || !it.is_old(Instant::now()))
            else {
                continue;
            };
            for (mut view, reply) in waiting.drain(..) {
                view.rack_label = view.rack_label.or_else(|| self.rack_label.clone());
                let _ = reply.send(Ok(State::json(&view, mirror.cluster(), backlog, &self.history, &cache)?));
            }
        }
    }
}
