//! The backtracking search through the requests' candidates.
//!
//! A request takes its candidates in their order only. Of devices that are alike to every request and constraint, one
//! is tried in each position.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::{
    Request,
    candidates::{self, Alternative, Candidate, MAX_RESULTS},
    supply::{Slot, Supply},
};
use crate::{
    devices::{AllocatedDevice, DeviceConstraint},
    filter_failure::{Cause, Shortfall},
};

/// One device that has been taken for a request.
#[derive(Clone, Copy)]
struct Pick<'a> {
    request: &'a Request<'a>,
    alternative: &'a Alternative<'a>,
    candidate: &'a Candidate,
}

pub(super) struct Search<'a, 's> {
    requests: &'a [Request<'a>],
    supply: Supply<'a>,
    picks: Vec<Pick<'a>>,
    steps: &'s mut usize,
    /// By slot: equal for devices that were alike when the search began. Empty until it first backtracks.
    kinds: Vec<usize>,
    /// The last constraint that refused a device.
    obstacle: Option<&'a DeviceConstraint>,
    has_too_many_results: bool,
}

impl<'a, 's> Search<'a, 's> {
    pub(super) fn new(requests: &'a [Request<'a>], supply: Supply<'a>, steps: &'s mut usize) -> Self {
        Self {
            requests,
            supply,
            picks: Vec::new(),
            steps,
            kinds: Vec::new(),
            obstacle: None,
            has_too_many_results: false,
        }
    }

    /// The devices for each of so many claims.
    pub(super) fn solve(mut self, claims: usize) -> Result<Vec<Vec<AllocatedDevice>>, Shortfall> {
        if !(self.are_enough_together() && self.meet_from(0)) {
            return Err(self.shortfall());
        }
        let mut results = vec![Vec::new(); claims];
        for Pick { request, alternative, candidate } in self.picks {
            results[request.claim].push(AllocatedDevice {
                request: alternative.request.name.clone(),
                class: alternative.request.class.clone(),
                device: self.supply.devices[candidate.slot].device().id.clone(),
                is_admin: alternative.request.is_admin,
                consumed: candidate.consumed.clone(),
            });
        }
        Ok(results)
    }

    /// Whether the requests for whole devices, that have no choice of alternatives, need no more than there are.
    fn are_enough_together(&self) -> bool {
        let only =
            self.requests.iter().filter(|it| it.alternatives.len() == 1).flat_map(|it| &it.alternatives);
        let whole =
            only.filter(|it| !it.request.is_admin && it.candidates.iter().all(|it| it.share.is_none()));
        let mut slots =
            SmallVec::<[Slot; 16]>::from_iter(whole.clone().flat_map(|it| &it.candidates).map(|it| it.slot));
        slots.sort_unstable();
        slots.dedup();
        whole.map(|it| it.count).sum::<usize>() <= slots.len()
    }

    /// Meets the requests from `index` on, or leaves the picks as they were.
    fn meet_from(&mut self, index: usize) -> bool {
        let Some(request) = self.requests.get(index) else { return true };
        let taken = self.picks.iter().filter(|it| it.request.claim == request.claim).count();
        request.alternatives.iter().any(|alternative| {
            let fits = taken + alternative.count <= MAX_RESULTS;
            self.has_too_many_results |= !fits;
            fits && self.pick(index, alternative, 0, alternative.count)
        })
    }

    /// Takes `missing` more of the alternative's candidates from `first` on, and meets the later requests.
    fn pick(&mut self, index: usize, alternative: &'a Alternative<'a>, first: usize, missing: usize) -> bool {
        if missing == 0 {
            return self.meet_from(index + 1);
        }
        let mut failed = SmallVec::<[Slot; 8]>::new();
        for (at, candidate) in alternative.candidates.iter().enumerate().skip(first) {
            if *self.steps == 0 || alternative.takes_all && at > first {
                break;
            }
            *self.steps -= 1;
            let pick = Pick { request: &self.requests[index], alternative, candidate };
            if !self.can_take(pick) || failed.iter().any(|&other| self.are_alike(other, candidate.slot)) {
                continue;
            }
            self.take(pick, 1);
            self.picks.push(pick);
            let may_repeat = candidate.share.is_some() && !alternative.takes_all;
            if self.pick(index, alternative, at + usize::from(!may_repeat), missing - 1) {
                return true;
            }
            self.picks.pop();
            self.take(pick, -1);
            failed.push(candidate.slot);
        }
        false
    }

    fn take(&mut self, Pick { alternative, candidate, .. }: Pick, sign: isize) {
        if !alternative.request.is_admin {
            self.supply.take(candidate.slot, candidate.share.as_ref(), sign);
        }
    }

    fn can_take(&mut self, Pick { request, alternative, candidate }: Pick<'a>) -> bool {
        let Candidate { slot, share, .. } = candidate;
        let offered = &self.supply.devices[*slot];
        let of_claim = self.picks.iter().filter(|it| it.request.claim == request.claim);
        let is_free = alternative.request.is_admin
            || offered.times(share.as_ref()) > 0 && self.supply.has_counters_for(*slot);
        if !is_free || share.is_none() && of_claim.clone().any(|it| it.candidate.slot == *slot) {
            return false;
        }
        let is_broken = |constraint: &&DeviceConstraint| {
            let values = |slot: Slot| {
                self.supply.devices[slot].device().attribute(&constraint.attribute).unwrap_or_default()
            };
            let covered = of_claim.clone().filter(|it| constraint.covers(it.alternative.request));
            let earlier = SmallVec::<[_; 8]>::from_iter(covered.map(|it| values(it.candidate.slot)));
            let mut own = values(*slot).iter();
            if constraint.is_distinct {
                own.any(|value| earlier.iter().any(|it| it.contains(value)))
            } else {
                !own.any(|value| earlier.iter().all(|it| it.contains(value)))
            }
        };
        let broken =
            request.spec.constraints.iter().filter(|it| it.covers(alternative.request)).find(is_broken);
        self.obstacle = broken.or(self.obstacle);
        broken.is_none()
    }

    /// Whether swapping the two devices would change nothing.
    fn are_alike(&mut self, a: Slot, b: Slot) -> bool {
        if self.kinds.is_empty() {
            self.kinds = self.kinds_of_devices();
        }
        let [a_state, b_state] = [a, b].map(|slot| self.supply.devices[slot].state());
        self.kinds[a] == self.kinds[b]
            && a_state.is_some()
            && a_state == b_state
            && self.picks.iter().all(|it| it.candidate.slot != a && it.candidate.slot != b)
    }

    fn kinds_of_devices(&self) -> Vec<usize> {
        let mut uses = vec![Vec::new(); self.supply.devices.len()];
        for (index, alternative) in self.requests.iter().flat_map(|it| &it.alternatives).enumerate() {
            for candidate in &alternative.candidates {
                uses[candidate.slot].push((index, &candidate.share));
            }
        }
        let claims = self.requests.chunk_by(|a, b| a.claim == b.claim);
        let constraints = Vec::from_iter(claims.flat_map(|requests| &requests[0].spec.constraints));
        let mut kinds = HashMap::default();
        let kind_of = |(slot, uses)| {
            let device = self.supply.devices.get(slot).map(|it: &super::supply::Offered| it.device());
            let values = Vec::from_iter(constraints.iter().map(|it| device?.attribute(&it.attribute)));
            *kinds.entry((uses, values)).or_insert(slot)
        };
        uses.into_iter().enumerate().map(kind_of).collect()
    }

    fn shortfall(&self) -> Shortfall {
        let candidates = self.requests.iter().flat_map(|it| &it.alternatives).flat_map(|it| &it.candidates);
        let cause = candidates::in_use(candidates.map(|it| &self.supply.devices[it.slot]));
        match self.obstacle {
            _ if *self.steps == 0 => {
                Shortfall(cause, "the search for a combination was cut off at its limit".into())
            }
            Some(DeviceConstraint { attribute, is_distinct, .. }) => {
                let field = if *is_distinct { "distinctAttribute" } else { "matchAttribute" };
                Shortfall(cause, format!("ruled out by the constraint {field} {attribute}"))
            }
            None if self.has_too_many_results => {
                Shortfall(Cause::NoMatch, format!("a claim may have at most {MAX_RESULTS} devices"))
            }
            None => Shortfall(cause, "too few for all requests together".into()),
        }
    }
}
