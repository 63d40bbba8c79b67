//! Turns assignments into decisions.

use std::time::Instant;

use prometheus_client::metrics::{
    counter::Counter,
    histogram::{Histogram, exponential_buckets},
};
use ullage_engine::{Advice, Engine};
use ullage_mesh::{Mesh, Span};
use ullage_mirror::{Malformed, Mirror, Wire};
use ullage_model::Unit;
use ullage_proto::cache::{Assignment, Decision, Verdict, decision::Outcome};

use crate::remote::Remotes;

pub(crate) struct Worker {
    pub(crate) mirror: Mirror,
    engine: Engine,
    remotes: Remotes,
    last_decision: u64,
    seconds: Histogram,
    refusals: Counter,
}

impl Worker {
    pub(crate) fn new(mesh: &Mesh, engine: Engine, remotes: Remotes) -> Self {
        let buckets = Histogram::new(exponential_buckets(1e-5, 4.0, 9));
        Self {
            mirror: Mirror::default(),
            engine,
            remotes,
            last_decision: 0,
            seconds: mesh.metric("scheduler_decision_seconds", "Time to decide one unit", buckets),
            refusals: mesh.metric(
                "scheduler_refusals",
                "Decisions that the cache refused",
                Counter::default(),
            ),
        }
    }

    /// How many units the remote plugins may be asked about at once. `None` if there are none.
    pub(crate) fn max_asked(&self) -> Option<usize> {
        self.remotes.max_in_flight()
    }

    pub(crate) fn ask(
        &mut self,
        mut assignment: Assignment,
    ) -> impl Future<Output = (Assignment, Vec<Advice>)> + use<> {
        let span = Span::remote(&assignment.traceparent);
        let advice = self.remotes.ask(assignment.unit.get_or_insert_default(), self.mirror.cluster(), &span);
        async move { (assignment, advice.await) }
    }

    pub(crate) fn decide(
        &mut self,
        term: u64,
        assignment: Assignment,
        advice: Vec<Advice>,
    ) -> Result<Decision, Malformed> {
        let start = Instant::now();
        let span = Span::remote(&assignment.traceparent).child("scheduler.decide");
        let _entered = span.enter();
        let mut unit = Unit::from_wire(assignment.unit.unwrap_or_default())?;
        // A member with room was bound or placed since the assignment was made, so the cache will refuse
        // whatever is decided. Its true place in the mirror must not be overwritten meanwhile.
        unit.members.retain(|member| self.mirror.cluster().occupant(&member.uid).is_none());

        self.last_decision += 1;
        let outcome = match self
            .mirror
            .assume(self.last_decision, &unit, |cluster| self.engine.place(&unit, advice, cluster))
        {
            Ok(place) => {
                span.set("ullage.placed", || place.placements.len() as i64);
                tracing::debug!(unit = unit.key.as_str(), pods = place.placements.len(), "placed");
                Outcome::Place(place.to_wire())
            }
            Err(wait) => {
                span.set("ullage.wait", || wait.message.clone());
                tracing::debug!(unit = unit.key.as_str(), why = wait.message, "cannot place");
                Outcome::Wait(wait.to_wire())
            }
        };
        self.seconds.observe(start.elapsed().as_secs_f64());
        Ok(Decision {
            id: self.last_decision,
            term,
            unit: unit.key.into(),
            generation: assignment.generation,
            cursor: self.mirror.cursor(),
            traceparent: span.traceparent(),
            outcome: Some(outcome),
        })
    }

    pub(crate) fn hear(&mut self, verdict: Verdict) {
        if let Some(refusal) = verdict.refusal {
            self.refusals.inc();
            tracing::debug!(reason = ?refusal.reason(), why = refusal.message, "the cache refused a decision");
            self.mirror.forget(verdict.id);
        }
    }
}
