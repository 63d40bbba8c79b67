//! What is done to reclaimed pods while they delay others. Time is counted in samples.
//!
//! ```text
//! (free) ──delayed────▶ throttled ──delayed──▶ offer withdrawn ──delayed──▶ a pod is evicted, and again
//!    ▲                      │ calm for the hold time, and then the quota rises step by step
//!    └──5 calm── lifted ◀───┘
//! ```
//!
//! A quota can itself cause a delay, because a pod whose period has just begun is not preempted at once. So if a rise
//! has brought the delay back, the next attempt lifts the quota without one.

#[cfg(test)]
mod tests;

use crate::{
    delay::{Delay, Resource},
    settings::share,
};

/// Delayed samples until each step, for CPU and for memory. Weights protect CPU meanwhile, and a throttle frees it at once.
/// Neither is true of memory. A weight that has just been lowered takes up to 5 s to act, which must not bring a throttle.
const THROTTLE_AFTER: [u32; 2] = [7, 2];
const WITHDRAW_AFTER: [u32; 2] = [11, 4];
const EVICT_AFTER: [u32; 2] = [30, 7];
/// Each further eviction takes this many more delayed samples.
const EVICT_EVERY: u32 = 5;
/// An eviction has helped if the delay has fallen below this share of what it was.
const HELPED_SHARE: f64 = 0.8;
/// This many calm samples cancel one delayed sample.
const CALM_PER_DELAYED: u32 = 10;
/// The hold time doubles whenever letting the pods back in has delayed a pod again.
const MIN_HOLD: u32 = 5;
const MAX_HOLD: u32 = 160;
/// After this many samples without a throttle, the hold time is the least again.
const FORGET_AFTER: u32 = 600;
/// The offer returns after this many calm samples without a quota.
const RELEASE_AFTER: u32 = 5;
const RISE_PERCENT: u32 = 5;
/// While less than this share of the node is idle, the pods keep a quota of what is idle.
const MIN_IDLE_PERCENT: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Throttle,
    WithdrawOffer,
    Evict(Resource),
    /// The last eviction for memory did not help, so the delay is the pod's own.
    GiveUp,
    Release,
}

/// One sample's figures, in millicores.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cpu {
    pub(crate) capacity: i64,
    /// What other work leaves idle, less a margin.
    pub(crate) idle: i64,
    /// What reclaimed pods use.
    pub(crate) used: i64,
    /// The least that they may be given.
    pub(crate) floor: i64,
}

#[derive(Default)]
pub(crate) struct Throttle {
    state: Option<Throttled>,
    /// Recent samples with a delay, for CPU and for memory.
    delayed: [u32; 2],
    /// Samples since the last delay.
    calm: u32,
    /// How many calm samples pass before the allowance rises. Zero if there has been no recent throttle.
    hold: u32,
    /// The delay for memory when an eviction was last called for, during this throttle.
    asked_at: Option<f64>,
    /// The same, for the last eviction that took place.
    evicted_at: Option<f64>,
}

pub(crate) struct Throttled {
    millicpu: i64,
    /// For how many samples the quota has been lifted.
    lifted: Option<u32>,
    has_rise_failed: bool,
    pub(crate) is_offer_withdrawn: bool,
    /// The latest delay.
    pub(crate) cause: Delay,
}

impl Throttled {
    /// The quota of all reclaimed pods together, unless it is lifted on trial.
    pub(crate) fn quota(&self) -> Option<i64> {
        self.lifted.is_none().then_some(self.millicpu)
    }
}

impl Throttle {
    pub(crate) fn state(&self) -> Option<&Throttled> {
        self.state.as_ref()
    }

    /// Whether a pod was delayed for memory a moment ago.
    pub(crate) fn needs_memory(&self) -> bool {
        self.calm < MIN_HOLD && self.state().is_some_and(|it| it.cause.resource == Resource::Memory)
    }

    /// Says that a reclaimed pod is terminating. An eviction for memory is judged only some samples after its pod has gone.
    pub(crate) fn wait_for_exit(&mut self) {
        if self.asked_at.is_some() {
            let memory = Resource::Memory as usize;
            self.evicted_at = self.asked_at;
            self.delayed[memory] = self.delayed[memory].min(EVICT_AFTER[memory] - EVICT_EVERY);
        }
    }

    /// Takes a sample, with its delay if that is past the threshold.
    pub(crate) fn update(&mut self, delay: Option<Delay>, cpu: Cpu) -> Option<Step> {
        match delay {
            Some(delay) => self.tighten(delay, cpu),
            None => self.relax(cpu),
        }
    }

    fn tighten(&mut self, cause: Delay, cpu: Cpu) -> Option<Step> {
        let Delay { resource, percent, .. } = cause;
        self.delayed[resource as usize] += 1;
        let delayed = self.delayed[resource as usize];
        let was_rising = self.state.is_none() || self.calm >= self.hold;
        if self.state.is_none() && delayed < THROTTLE_AFTER[resource as usize] {
            return None;
        }
        if was_rising {
            self.hold = (self.hold * 2).clamp(MIN_HOLD, MAX_HOLD);
        }
        self.calm = 0;
        let before = self.state.take();
        let allowed = before.as_ref().map_or(cpu.used, |it| it.millicpu.min(cpu.used));
        // Even a little CPU is enough to flood the page cache.
        let millicpu =
            if resource == Resource::Memory { 0 } else { (allowed / 2).min(cpu.idle) }.max(cpu.floor);
        let was_withdrawn = before.as_ref().is_some_and(|it| it.is_offer_withdrawn);
        let is_offer_withdrawn = was_withdrawn || delayed >= WITHDRAW_AFTER[resource as usize];
        let has_rise_failed = before
            .as_ref()
            .is_some_and(|it| if was_rising { it.lifted.is_none() } else { it.has_rise_failed });
        self.state = Some(Throttled { millicpu, lifted: None, has_rise_failed, is_offer_withdrawn, cause });
        if before.is_none() {
            Some(Step::Throttle)
        } else if is_offer_withdrawn != was_withdrawn {
            Some(Step::WithdrawOffer)
        } else if delayed >= EVICT_AFTER[resource as usize] {
            self.delayed[resource as usize] -= EVICT_EVERY;
            if resource == Resource::Cpu {
                return Some(Step::Evict(resource));
            }
            self.asked_at = Some(percent);
            let has_helped = self.evicted_at.is_none_or(|then| percent < then * HELPED_SHARE);
            Some(if has_helped { Step::Evict(resource) } else { Step::GiveUp })
        } else {
            None
        }
    }

    fn relax(&mut self, cpu: Cpu) -> Option<Step> {
        self.calm = self.calm.saturating_add(1);
        let Some(state) = &mut self.state else {
            self.delayed = [0; 2];
            if self.calm >= FORGET_AFTER {
                self.hold = 0;
            }
            return None;
        };
        if self.calm.is_multiple_of(CALM_PER_DELAYED) {
            self.delayed = self.delayed.map(|count| count.saturating_sub(1));
        }
        let is_rising = self.calm >= self.hold;
        let is_ready =
            state.millicpu >= cpu.idle || state.has_rise_failed && state.cause.resource == Resource::Cpu;
        if state.lifted.is_some()
            || is_rising && is_ready && cpu.idle >= share(cpu.capacity, MIN_IDLE_PERCENT)
        {
            if *state.lifted.insert(state.lifted.map_or(0, |samples| samples + 1)) < RELEASE_AFTER {
                return None;
            }
            *self = Self { calm: self.calm, hold: self.hold, ..Self::default() };
            return Some(Step::Release);
        }
        let rise = if is_rising { share(cpu.capacity, RISE_PERCENT) } else { 0 };
        state.millicpu = state.millicpu.saturating_add(rise).min(cpu.idle).max(cpu.floor);
        None
    }
}
