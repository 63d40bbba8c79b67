//! The connected schedulers: what each one has been given, and what it is still to be told.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use foldhash::HashMap;
use hashlink::LinkedHashMap;
use prost::Message;
use tokio::{sync::mpsc, time::Instant};
use tonic::Status;
use ullage_mesh::Span;
use ullage_model::Name;
use ullage_proto::cache::{
    Assignment, Hello, Refusal, Verdict, Welcome, WorkResponse, work_response::Greeting,
};

use crate::feed::BATCH_BYTES;

pub(crate) const MAX_WINDOW: u32 = 1024;
const MAX_SCHEDULERS: usize = 256;
/// The most that a repeated field adds to each of its messages.
const FRAMING_BYTES: usize = 5;
const REMEMBERED_VERDICTS: usize = 4096;
/// A scheduler that has units and decides none of them for this long is taken for hung.
const MAX_SILENCE: Duration = Duration::from_secs(15);
/// Schedulers hear something this often, so that they can tell an idle leader from a frozen one.
const HEARTBEAT: Duration = Duration::from_millis(800);

/// Never reused, so that a stream from an earlier term is never taken for a current one.
pub(crate) type SchedulerId = u64;
pub(crate) type Outbox = mpsc::Sender<Result<WorkResponse, Status>>;

/// The record of one assignment.
pub(super) struct Ticket {
    /// Open until the unit is decided.
    pub(super) span: Span,
    /// The scheduler decides on the state at this sequence or a later one.
    pub(super) sequence: u64,
    /// A placement by the same scheduler was refused while this was out.
    pub(super) is_shadowed: bool,
}

pub(super) struct Scheduler {
    name: String,
    window: usize,
    outbox: Outbox,
    /// By unit key and generation.
    tickets: HashMap<(Name, u64), Ticket>,
    last_heard: Option<Instant>,
    last_sent: Option<Instant>,
    verdicts: LinkedHashMap<u64, Option<Refusal>>,
    unsent_verdicts: Vec<Verdict>,
    unsent_assignments: Vec<Assignment>,
}

#[derive(Default)]
pub(super) struct Schedulers(BTreeMap<SchedulerId, Scheduler>);

impl Schedulers {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.0.values().map(|scheduler| scheduler.name.clone()).collect()
    }

    pub(super) fn welcome(&mut self, hello: Hello, outbox: Outbox, term: u64) -> Result<SchedulerId, Status> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        if self.0.len() >= MAX_SCHEDULERS {
            return Err(Status::resource_exhausted(format!(
                "a cache serves at most {MAX_SCHEDULERS} schedulers"
            )));
        }
        let greeting = Some(Greeting::Welcome(Welcome { term }));
        let _ = outbox.try_send(Ok(WorkResponse { greeting, ..WorkResponse::default() }));
        let (id, name) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), ullage_mesh::clip(&hello.name));
        tracing::info!(scheduler = name, "a scheduler joined");
        let scheduler = Scheduler {
            name,
            window: hello.window as usize,
            outbox,
            tickets: HashMap::default(),
            last_heard: None,
            last_sent: None,
            verdicts: LinkedHashMap::new(),
            unsent_verdicts: Vec::new(),
            unsent_assignments: Vec::new(),
        };
        self.0.insert(id, scheduler);
        Ok(id)
    }

    /// Ends a scheduler's stream. Returns the key and generation of each unit that it had.
    pub(super) fn remove(&mut self, id: SchedulerId, why: &str) -> Vec<(Name, u64)> {
        let Some(scheduler) = self.0.remove(&id) else { return Vec::new() };
        tracing::info!(scheduler = scheduler.name, "a scheduler left: {why}");
        let _ = scheduler.outbox.try_send(Err(Status::aborted(format!("this scheduler was dropped: {why}"))));
        scheduler.tickets.into_keys().collect()
    }

    pub(super) fn least_busy(&mut self) -> Option<&mut Scheduler> {
        self.0.values_mut().filter(|s| s.tickets.len() < s.window).min_by_key(|s| s.tickets.len())
    }

    /// Whether a decision is to be judged. A repeat is not, and gets its first verdict again.
    pub(super) fn is_new_decision(&mut self, id: SchedulerId, decision: u64) -> bool {
        let Some(scheduler) = self.0.get_mut(&id) else { return false };
        let repeated = scheduler
            .verdicts
            .get(&decision)
            .map(|refusal| Verdict { id: decision, refusal: refusal.clone() });
        let is_new = repeated.is_none();
        scheduler.unsent_verdicts.extend(repeated);
        is_new
    }

    pub(super) fn redeem(
        &mut self,
        id: SchedulerId,
        key: &Name,
        generation: u64,
        now: Instant,
    ) -> Option<Ticket> {
        let scheduler = self.0.get_mut(&id)?;
        scheduler.tickets.remove(&(key.clone(), generation)).inspect(|_| scheduler.last_heard = Some(now))
    }

    pub(super) fn answer(&mut self, id: SchedulerId, decision: u64, refusal: Option<Refusal>) {
        let Some(scheduler) = self.0.get_mut(&id) else { return };
        if refusal.is_some() {
            scheduler.tickets.values_mut().for_each(|ticket| ticket.is_shadowed = true);
        }
        if scheduler.verdicts.len() >= REMEMBERED_VERDICTS {
            scheduler.verdicts.pop_front();
        }
        scheduler.verdicts.insert(decision, refusal.clone());
        scheduler.unsent_verdicts.push(Verdict { id: decision, refusal });
    }

    /// Sends what is unsent. Returns the schedulers to drop, with the reason.
    pub(super) fn flush(&mut self, now: Instant) -> Vec<(SchedulerId, &'static str)> {
        let fault = |scheduler: &mut Scheduler| {
            let is_hung = !scheduler.tickets.is_empty()
                && scheduler.last_heard.is_some_and(|at| now > at + MAX_SILENCE);
            if is_hung {
                Some("it decided nothing for 15 s")
            } else if scheduler.outbox.is_closed() {
                Some("its stream ended")
            } else {
                scheduler.send(now).is_none().then_some("it does not read its stream")
            }
        };
        self.0.iter_mut().filter_map(|(&id, scheduler)| Some((id, fault(scheduler)?))).collect()
    }
}

impl Scheduler {
    pub(super) fn assign(&mut self, key: Name, assignment: Assignment, span: Span, now: Instant) {
        if self.tickets.is_empty() {
            self.last_heard = Some(now);
        }
        let sequence = assignment.cursor.unwrap_or_default().sequence;
        self.tickets.insert((key, assignment.generation), Ticket { span, sequence, is_shadowed: false });
        self.unsent_assignments.push(assignment);
    }

    /// Verdicts go first, so that nothing assigned after a refusal is decided before it is heard.
    fn send(&mut self, now: Instant) -> Option<()> {
        let (mut verdicts, mut assignments) =
            (self.unsent_verdicts.drain(..), self.unsent_assignments.drain(..));
        while verdicts.len() + assignments.len() > 0 || *self.last_sent.get_or_insert(now) + HEARTBEAT <= now
        {
            self.last_sent = Some(now);
            let (mut response, mut bytes) = (WorkResponse::default(), 0);
            while bytes < BATCH_BYTES {
                if let Some(verdict) = verdicts.next() {
                    bytes += verdict.encoded_len() + FRAMING_BYTES;
                    response.verdicts.push(verdict);
                } else if let Some(assignment) = assignments.next() {
                    bytes += assignment.encoded_len() + FRAMING_BYTES;
                    response.assignments.push(assignment);
                } else {
                    break;
                }
            }
            self.outbox.try_send(Ok(response)).ok()?;
        }
        Some(())
    }
}
