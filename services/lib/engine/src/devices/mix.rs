//! The shapes of the pods that ask for devices, and how much of a node's free devices they could use.
//!
//! This follows fragmentation gradient descent (Weng et al., USENIX ATC 2023): a pod goes where it takes the least from
//! what typical pods could still use.

use foldhash::HashMap;
use ullage_model::{
    Name, Resources,
    devices::WHOLE_DEVICE,
    resources::{CPU, MEMORY, device_class_of},
};

/// The mix has the commonest shapes that cover this part of the pods, and at most this many.
const COVERAGE: f64 = 0.95;
const MAX_SHAPES: usize = 64;
/// The mix is made anew whenever the pods seen have doubled, and at least this often. Counts are then halved, so that
/// it follows the workload.
const PERIOD: u32 = 4096;

/// What a pod asks of one class.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Shape {
    class: Name,
    devices: i64,
    /// Thousandths of each device.
    each: i64,
    cpu: i64,
    memory: i64,
}

/// What a node has free.
#[derive(Clone, Debug)]
pub(super) struct Free {
    pub(super) cpu: i64,
    pub(super) memory: i64,
    /// The thousandths of each device of one class.
    pub(super) devices: Vec<i64>,
}

#[derive(Debug, Default)]
pub(super) struct Mix {
    seen: HashMap<Shape, u32>,
    total: u32,
    next_update: u32,
    /// Each with its part of its class's pods.
    shapes: Vec<(Shape, f64)>,
}

impl Mix {
    /// Counts a pod with these requests. Says whether the mix has changed.
    pub(super) fn observe(&mut self, requests: &Resources) -> bool {
        for (resource, amount) in requests.iter().filter(|&(_, amount)| amount > 0) {
            let Some(class) = device_class_of(resource) else { continue };
            let devices = (amount - 1) / WHOLE_DEVICE + 1;
            let [cpu, memory] = [CPU, MEMORY].map(|name| requests.get(name).unwrap_or(0));
            *self
                .seen
                .entry(Shape { class: class.into(), devices, each: amount / devices, cpu, memory })
                .or_default() += 1;
            self.total += 1;
        }
        let is_due = self.total > self.next_update;
        if is_due {
            self.update();
        }
        is_due
    }

    /// The class that the most pods ask for.
    pub(super) fn commonest_class(&self) -> Option<&Name> {
        self.shapes.first().map(|(shape, _)| &shape.class)
    }

    /// The thousandths of the free devices that a typical pod of the class could use.
    pub(super) fn usable(&self, class: &str, free: &Free) -> f64 {
        let shapes = self.shapes.iter().filter(|(shape, _)| shape.class == class);
        shapes.map(|(shape, part)| part * shape.usable(free)).sum()
    }

    fn update(&mut self) {
        let mut commonest = Vec::from_iter(self.seen.iter().map(|(shape, &count)| (shape.clone(), count)));
        commonest.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
        let (mut covered, mut of_class) = (0, HashMap::<Name, u32>::default());
        commonest.truncate(MAX_SHAPES);
        commonest.retain(|(shape, count)| {
            let is_needed = f64::from(covered) < COVERAGE * f64::from(self.total);
            covered += count;
            *of_class.entry(shape.class.clone()).or_default() += if is_needed { *count } else { 0 };
            is_needed
        });
        let with_part = |(shape, count): (Shape, u32)| {
            let part = f64::from(count) / f64::from(of_class[&shape.class]);
            (shape, part)
        };
        self.shapes = commonest.into_iter().map(with_part).collect();
        if self.total >= 2 * PERIOD {
            self.seen.retain(|_, count| {
                *count /= 2;
                *count > 0
            });
            self.total = self.seen.values().sum();
        }
        self.next_update = self.total + self.total.min(PERIOD);
    }
}

impl Shape {
    /// The mean of two amounts: the free devices that have room for the shape, and what copies of it would take of them.
    fn usable(&self, free: &Free) -> f64 {
        let large_enough = free.devices.iter().filter(|&&it| it >= self.each);
        let (sum, slots) = large_enough.fold((0, 0), |(sum, slots), it| (sum + it, slots + it / self.each));
        let by_resources = [(free.cpu, self.cpu), (free.memory, self.memory)]
            .into_iter()
            .filter_map(|(free, each)| free.checked_div(each));
        match by_resources.fold(slots / self.devices, i64::min) {
            ..=0 => 0.0,
            copies => (sum + copies * self.devices * self.each) as f64 / 2.0,
        }
    }
}
