use std::sync::Arc;

use fastrand::Rng;

use super::*;
use crate::devices::{
    Attribute, Capacity, CounterSet, Device, DeviceChange, DeviceClass, DeviceConstraint, DeviceRequest,
    DeviceSelector, Scalar, Slice,
};

const STEPS: usize = 50_000;
/// Each device's `memory`, and the pool's one counter.
const FULL: i64 = 4;

/// A device, with the attribute `group`.
#[derive(Clone, Copy, Debug, Default)]
struct Gpu {
    group: i64,
    is_shareable: bool,
    counted: i64,
}

/// A request or an alternative.
#[derive(Clone, Copy, Debug)]
struct Ask {
    count: u32,
    max_group: i64,
    memory: i64,
}

#[derive(Debug, Default)]
struct Case {
    gpus: Vec<Gpu>,
    /// Each with its alternatives.
    requests: Vec<Vec<Ask>>,
    /// The requests that each covers, and whether their groups must differ.
    constraints: Vec<(Vec<usize>, bool)>,
}

/// The indices of a request, of its alternative and of a device.
type Pick = [usize; 3];

impl Case {
    fn random(rng: &mut Rng) -> Self {
        let gpu = |rng: &mut Rng| Gpu {
            group: rng.i64(0..3),
            is_shareable: rng.u8(..3) == 0,
            counted: rng.i64(-4..3).max(0),
        };
        let ask =
            |rng: &mut Rng| Ask { count: rng.u32(1..3), max_group: rng.i64(0..5), memory: rng.i64(1..=FULL) };
        let requests = rng.usize(1..4);
        let constraint =
            |rng: &mut Rng| (Vec::from_iter((0..requests).filter(|&it| it == 0 || rng.bool())), rng.bool());
        Self {
            gpus: (0..rng.usize(2..7)).map(|_| gpu(rng)).collect(),
            requests: (0..requests).map(|_| (0..rng.usize(1..3)).map(|_| ask(rng)).collect()).collect(),
            constraints: (0..rng.usize(..3)).map(|_| constraint(rng)).collect(),
        }
    }

    fn devices(&self) -> Devices {
        let set = |amount| CounterSet { name: "set".into(), counters: [("counter", amount)].into() };
        let device = |(index, gpu): (usize, &Gpu)| Device {
            id: format!("d/p/{index}").into(),
            node: "n".into(),
            attributes: vec![Attribute {
                name: "group".into(),
                values: vec![Scalar::Int(gpu.group)],
                is_list: false,
            }],
            capacities: vec![Capacity { name: "memory".into(), value: FULL, ..Capacity::default() }],
            is_shareable: gpu.is_shareable,
            consumes: Vec::from_iter((gpu.counted > 0).then(|| set(gpu.counted))),
            ..Device::default()
        };
        let listed = self.gpus.iter().enumerate().map(device).map(Arc::new).collect();
        let slice = Slice {
            pool: "d/p".into(),
            generation: 1,
            slice_count: 1,
            devices: listed,
            counter_sets: vec![set(FULL)],
        };
        let mut devices = Devices::default();
        devices.apply(DeviceChange::Class("c".into(), Some(DeviceClass::default().into())));
        devices.apply(DeviceChange::Slice("s".into(), Some(slice.into())));
        devices
    }

    fn spec(&self) -> ClaimSpec {
        let request = |parent: usize, index: usize, ask: &Ask| DeviceRequest {
            name: format!("{parent}/{index}").into(),
            class: "c".into(),
            selectors: vec![DeviceSelector::new(&format!("device.attributes.d.group <= {}", ask.max_group))],
            count: ask.count,
            capacity: [("memory", ask.memory)].into(),
            ..DeviceRequest::default()
        };
        let requests = self.requests.iter().enumerate();
        let constraint = |(requests, is_distinct): &(Vec<usize>, bool)| DeviceConstraint {
            requests: requests.iter().map(|it| it.to_string().into()).collect(),
            attribute: "d/group".into(),
            is_distinct: *is_distinct,
        };
        ClaimSpec {
            requests: requests
                .flat_map(|(parent, all)| {
                    all.iter().enumerate().map(move |(index, ask)| request(parent, index, ask))
                })
                .collect(),
            constraints: self.constraints.iter().map(constraint).collect(),
        }
    }

    /// The outcome, with the steps that it took.
    fn allocate(&self, proposal: Option<&Proposal>) -> (Result<Vec<AllocatedDevice>, String>, usize) {
        let (wanted, mut steps) = (
            Wanted {
                spec: &self.spec(),
                proposal,
                skipped_alternatives: 0,
                selector_budget: &usize::MAX.into(),
            },
            STEPS,
        );
        let node = Node { name: "n".into(), ..Node::default() };
        let outcome = allocate(&[wanted], &node, &self.devices(), &|_, _, _| 0, &mut steps);
        (outcome.map(|it| it.concat()).map_err(|it| it.to_string()), STEPS - steps)
    }

    fn allows(&self, picks: &[Pick]) -> bool {
        let ask = |&[request, alternative, _]: &Pick| self.requests[request][alternative];
        let on = |index: usize| picks.iter().filter(move |it| it[2] == index);
        let has_room = |(index, gpu): (usize, &Gpu)| {
            on(index).map(|it| if gpu.is_shareable { ask(it).memory } else { FULL }).sum::<i64>() <= FULL
        };
        let used = self.gpus.iter().enumerate().filter(|(index, _)| on(*index).count() > 0);
        let holds = |(requests, is_distinct): &(Vec<usize>, bool)| {
            let groups = Vec::from_iter(
                picks.iter().filter(|it| requests.contains(&it[0])).map(|it| self.gpus[it[2]].group),
            );
            let different = std::collections::BTreeSet::from_iter(&groups).len();
            if *is_distinct { different == groups.len() } else { different <= 1 }
        };
        picks.iter().all(|it| self.gpus[it[2]].group <= ask(it).max_group)
            && self.gpus.iter().enumerate().all(has_room)
            && used.map(|(_, gpu)| gpu.counted).sum::<i64>() <= FULL
            && self.constraints.iter().all(holds)
    }

    /// The first solution that starts with `picks`, by trying every device in every position.
    fn first_solution(&self, picks: &[Pick]) -> Option<Vec<Pick>> {
        let (request, alternatives) = match picks.last() {
            _ if !self.allows(picks) => return None,
            None => (0, 0..self.requests[0].len()),
            Some(&[request, it, _])
                if picks.iter().filter(|it| it[0] == request).count()
                    < self.requests[request][it].count as usize =>
            {
                (request, it..it + 1)
            }
            Some(&[request, ..]) if request + 1 == self.requests.len() => return Some(picks.into()),
            Some(&[request, ..]) => (request + 1, 0..self.requests[request + 1].len()),
        };
        let mut next = alternatives.flat_map(|alternative| {
            let is_part = self.requests[request][alternative].memory < FULL;
            let mut devices = Vec::from_iter(0..self.gpus.len());
            devices.sort_by_key(|&it| self.gpus[it].is_shareable != is_part);
            devices.into_iter().map(move |device| [request, alternative, device])
        });
        next.find_map(|pick| self.first_solution(&[picks, &[pick]].concat()))
    }
}

#[test]
fn the_search_finds_the_first_solution_that_trying_everything_does_and_accepts_it_as_a_proposal() {
    let mut solved = 0;
    for seed in 0..1500 {
        let case = Case::random(&mut Rng::with_seed(seed));
        let named = |[request, alternative, device]: Pick| {
            (format!("{request}/{alternative}").into(), format!("d/p/{device}").into())
        };
        let want = case.first_solution(&[]).map(|picks| Proposal::from_iter(picks.into_iter().map(named)));
        let got = |proposal| {
            case.allocate(proposal)
                .0
                .ok()
                .map(|all| Proposal::from_iter(all.into_iter().map(|it| (it.request, it.device))))
        };
        assert_eq!(got(None), want, "seed {seed}: {case:?}");
        assert_eq!(got(want.as_ref()), want, "seed {seed}: {case:?}");
        solved += usize::from(want.is_some());
    }
    assert!((500..1000).contains(&solved), "{solved}");
}

fn asking(count: u32) -> Vec<Ask> {
    vec![Ask { count, max_group: 100, memory: 1 }]
}

#[test]
fn more_devices_than_there_are_is_refused_by_counting() {
    for (counts, why) in
        [(&[17][..], "it needs 17, and fewer match"), (&[9, 8], "too few for all requests together")]
    {
        let case = Case {
            gpus: vec![Gpu::default(); 16],
            requests: counts.iter().copied().map(asking).collect(),
            ..Case::default()
        };
        let (outcome, steps) = case.allocate(None);
        assert!(outcome.as_ref().is_err_and(|it| it.contains(why)) && steps == 0, "{outcome:?} in {steps}");
    }
}

#[test]
fn a_search_that_cannot_succeed_ends_soon_among_equal_devices_and_at_its_limit_among_others() {
    let gpus = |groups: i64| Vec::from_iter((0..60).map(|it| Gpu { group: it % groups, ..Gpu::default() }));
    for (groups, count, is_distinct, why, most_steps) in [
        (4, 16, false, "ruled out by the constraint matchAttribute d/group", 5000),
        (30, 31, true, "cut off at its limit", STEPS),
    ] {
        let case = Case {
            gpus: gpus(groups),
            requests: vec![asking(count)],
            constraints: vec![(vec![0], is_distinct)],
        };
        let (outcome, steps) = case.allocate(None);
        assert!(
            outcome.as_ref().is_err_and(|it| it.contains(why)) && steps <= most_steps,
            "{outcome:?} in {steps}"
        );
    }
}
