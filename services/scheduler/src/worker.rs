//! Adds the remote plugins, the clock and the metrics to a [`SchedulerState`].

use std::time::SystemTime;

use prometheus_client::metrics::{
    counter::Counter,
    histogram::{Histogram, exponential_buckets},
};
use tokio::time::Instant;
use ullage_engine::{Advice, Engine};
use ullage_mesh::{Mesh, Span};
use ullage_mirror::{Malformed, Mirror};
use ullage_proto::cache::{Assignment, Decision, WorkResponse};

use crate::{SchedulerState, remote::Remotes};

pub(crate) struct Worker {
    state: SchedulerState,
    remotes: Remotes,
    seconds: Histogram,
    refusals: Counter,
    cut_off: Counter,
}

impl Worker {
    pub(crate) fn new(mesh: &Mesh, engine: Engine, remotes: Remotes) -> Self {
        let buckets = Histogram::new(exponential_buckets(1e-5, 4.0, 9));
        let counter = |name, help| mesh.metric(name, help, Counter::default());
        Self {
            state: SchedulerState::new(engine),
            remotes,
            seconds: mesh.metric("scheduler_decision_seconds", "Time to decide one unit", buckets),
            refusals: counter("scheduler_refusals", "Decisions that the cache refused"),
            cut_off: counter("scheduler_searches_cut_off", "Decisions whose search stopped at a limit"),
        }
    }

    pub(crate) fn mirror(&mut self) -> &mut Mirror {
        self.state.mirror()
    }

    /// How many units may have calls to remote plugins in flight at once. `None` if there are no remote plugins.
    pub(crate) fn max_in_flight(&self) -> Option<usize> {
        self.remotes.max_in_flight()
    }

    pub(crate) fn ask(
        &mut self,
        mut assignment: Assignment,
    ) -> impl Future<Output = (Assignment, Vec<Advice>)> + use<> {
        let span = Span::remote(&assignment.traceparent);
        let advice =
            self.remotes.ask(assignment.unit.get_or_insert_default(), self.state.mirror().cluster(), &span);
        async move { (assignment, advice.await) }
    }

    pub(crate) fn decide(
        &mut self,
        term: u64,
        assignment: Assignment,
        advice: Vec<Advice>,
    ) -> Result<Decision, Malformed> {
        let start = Instant::now();
        self.mirror().set_date(SystemTime::now());
        let decision = self.state.decide(term, assignment, advice, start)?;
        let time = start.elapsed();
        self.state.record_duration(start, time);
        self.seconds.observe(time.as_secs_f64());
        self.cut_off.inc_by(self.state.last_work().is_cut_off.into());
        Ok(decision)
    }

    pub(crate) fn handle_response(&mut self, response: &WorkResponse) {
        self.refusals.inc_by(self.state.handle_response(response));
    }
}
