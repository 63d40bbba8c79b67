//! The shapes of the pods that ask for devices, and how much of a node's free devices they could use.
//!
//! This follows fragmentation gradient descent (Weng et al., USENIX ATC 2023): a pod goes where it takes the least from
//! what typical pods could still use. The paper counts all of a device that has room for a pod. Here it counts for what
//! a series of pods could fill of it, since a remainder that is too small for any is lost.

use std::collections::BTreeMap;

use foldhash::HashMap;
use ullage_model::{
    Name, Resources,
    devices::WHOLE_DEVICE,
    resources::{CPU, MEMORY, device_class_of},
};

/// The mix has this many of the commonest shapes.
const MAX_SHAPES: usize = 64;
/// The mix is made anew whenever the pods seen have doubled, and at least this often. Counts are then halved, so that
/// it follows the workload.
const PERIOD: u32 = 4096;
/// The free part of a device is taken to get the best of this many pods. On a production trace 20 to 64 do alike. At
/// 100 every remainder seems usable, and pods open new devices where they could fill others.
const CHOICES: i32 = 32;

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
    /// The class of the commonest shape is first.
    classes: Vec<(Name, ClassMix)>,
}

/// The pods of one class.
#[derive(Debug, Default)]
struct ClassMix {
    /// The part of them that asks for one device or less.
    single_part: f64,
    /// By the thousandths that a device has free: how many those are expected to fill.
    fill: Vec<f64>,
    /// What pods take of each, for one thousandth of a device.
    cpu: f64,
    memory: f64,
    /// The shapes of several devices, each with its part of the pods.
    several: Vec<(Shape, f64)>,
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
        self.classes.first().map(|(class, _)| class)
    }

    /// The thousandths of the free devices that a typical pod of the class could use.
    pub(super) fn usable(&self, class: &str, free: &Free) -> f64 {
        self.classes.iter().find(|(name, _)| name == class).map_or(0.0, |(_, it)| it.usable(free))
    }

    fn update(&mut self) {
        let mut commonest = Vec::from_iter(self.seen.iter().map(|(shape, &count)| (shape.clone(), count)));
        commonest.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
        commonest.truncate(MAX_SHAPES);
        self.classes.clear();
        for (Shape { class, .. }, _) in &commonest {
            if self.classes.iter().all(|(known, _)| known != class) {
                let shapes = Vec::from_iter(commonest.iter().filter(|(it, _)| it.class == *class));
                self.classes.push((class.clone(), ClassMix::of(&shapes)));
            }
        }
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

impl ClassMix {
    /// Of these shapes, each with how many pods had it.
    fn of(shapes: &[&(Shape, u32)]) -> Self {
        let pods = shapes.iter().map(|(_, count)| f64::from(*count)).sum::<f64>();
        let parts = shapes.iter().map(|(shape, count)| (shape, f64::from(*count) / pods));
        let mean =
            |amount: fn(&Shape) -> i64| parts.clone().map(|(it, part)| part * amount(it) as f64).sum::<f64>();
        let thousandths = mean(|it| it.devices * it.each);
        let mut sizes = BTreeMap::<usize, f64>::new();
        for (shape, part) in parts.clone() {
            *sizes.entry(shape.each as usize).or_default() += part;
        }
        Self {
            single_part: mean(|it| (it.devices == 1).into()),
            fill: expected_fill(&sizes),
            cpu: mean(|it| it.cpu) / thousandths,
            memory: mean(|it| it.memory) / thousandths,
            several: parts.filter(|(it, _)| it.devices > 1).map(|(it, part)| (it.clone(), part)).collect(),
        }
    }

    fn usable(&self, free: &Free) -> f64 {
        let filled = free.devices.iter().filter_map(|&it| self.fill.get(it as usize)).sum::<f64>();
        let needed =
            [(free.cpu, self.cpu), (free.memory, self.memory)].into_iter().filter(|&(_, each)| each > 0.0);
        let single = needed.map(|(free, each)| free.max(0) as f64 / each).fold(filled, f64::min);
        self.single_part * single
            + self.several.iter().map(|(shape, part)| part * shape.usable(free)).sum::<f64>()
    }
}

/// For each amount that a device can have free, what is filled of it if the best of [`CHOICES`] pods comes, again and
/// again. `sizes` has the part of the pods that takes each number of thousandths.
fn expected_fill(sizes: &BTreeMap<usize, f64>) -> Vec<f64> {
    let mut fill = vec![0.0];
    for free in 1..=WHOLE_DEVICE as usize {
        let fitting = sizes.range(1..=free);
        let mut outcomes =
            Vec::from_iter(fitting.map(|(&size, &part)| (size as f64 + fill[free - size], part)));
        outcomes.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
        // The part of the pods that would do no better than the next outcome.
        let mut no_better = 1.0_f64;
        let weighted = outcomes.into_iter().map(|(filled, part)| {
            let with_it = no_better.powi(CHOICES);
            no_better = (no_better - part).max(0.0);
            filled * (with_it - no_better.powi(CHOICES))
        });
        fill.push(weighted.sum());
    }
    fill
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

#[cfg(test)]
mod tests {
    use ullage_model::resources::device_class_resource;

    use super::*;

    /// Pods that ask for these thousandths, and for 8 CPUs with each whole device.
    fn mix(amounts: &[i64]) -> Mix {
        let mut mix = Mix::default();
        for &amount in amounts {
            mix.observe(&Resources::from_iter([
                (device_class_resource("c"), amount),
                (CPU.into(), 8 * amount),
            ]));
        }
        mix.update();
        mix
    }

    #[test]
    fn what_is_usable_depends_on_the_pods_that_have_been_seen() {
        for (amounts, devices, cpus, want) in [
            (&[300][..], &[1000, 200][..], 64, 900),
            (&[300, 700], &[1000, 650], 64, 1600),
            (&[1000], &[1000, 1000, 999], 64, 2000),
            (&[1000], &[1000, 1000], 4, 500),
            (&[2000], &[1000, 500], 64, 0),
            (&[1000, 2000], &[1000, 500], 64, 500),
            (&[], &[1000], 64, 0),
        ] {
            let free = Free { cpu: cpus * 1000, memory: 0, devices: devices.into() };
            assert_eq!(mix(amounts).usable("c", &free).round(), f64::from(want), "{amounts:?} on {free:?}");
        }
    }
}
