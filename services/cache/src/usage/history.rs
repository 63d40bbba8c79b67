//! Each queue's past use: an average over time in which the weight of a moment halves with each half-life.
//!
//! While the use is constant, the average at any later date follows from one record of it. So the history needs
//! saving only when the use changes, and a new leader can work out the time that no leader saw.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use ullage_model::Name;

const VERSION: u32 = 1;
/// A ConfigMap holds 1 MiB.
const MAX_BYTES: usize = 900 * 1024;
/// Fractions are stored, and given out, in whole millionths, so that a decay comes to an end.
const PARTS: f64 = 1e6;

/// Fractions of the capacity, by queue and resource.
pub(crate) type Fractions = BTreeMap<Name, BTreeMap<Name, f64>>;

#[derive(Debug)]
pub(crate) struct UsageHistory {
    half_life: Duration,
    /// The date that the averages are for.
    date: Timestamp,
    /// The date from which this history has been told the use.
    start: Timestamp,
    queues: BTreeMap<Name, BTreeMap<Name, Usage>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Usage {
    average: f64,
    current: f64,
}

/// A history as it is saved.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Saved {
    version: u32,
    /// In Unix seconds.
    pub(super) date: i64,
    resources: Vec<Name>,
    /// For each resource that the queue has used: its index, and the average and the current use in millionths.
    queues: BTreeMap<Name, Vec<(usize, u32, u32)>>,
}

impl Saved {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_str(text).map_err(|error| error.to_string())?;
        if version != VERSION {
            return Err(format!("it has version {version}, and only {VERSION} is known"));
        }
        let saved: Self = serde_json::from_str(text).map_err(|error| error.to_string())?;
        Timestamp::from_second(saved.date).map_err(|error| format!("date: {error}"))?;
        for (key, entries) in &saved.queues {
            for &(index, average, current) in entries {
                if index >= saved.resources.len() || f64::from(average.max(current)) > PARTS {
                    return Err(format!(
                        "the entry [{index}, {average}, {current}] of {key} is out of range"
                    ));
                }
            }
        }
        Ok(saved)
    }
}

impl UsageHistory {
    /// A history in which nothing was used before `date`.
    pub(crate) fn new(half_life: Duration, date: Timestamp) -> Self {
        Self { half_life, date, start: date, queues: BTreeMap::new() }
    }

    /// From `date` on, the use is `current`. A queue that this does not list is forgotten. Says whether anything changed.
    pub(crate) fn set_use(&mut self, current: &Fractions, date: Timestamp) -> bool {
        self.advance(date);
        let count = self.queues.len();
        self.queues.retain(|key, _| current.contains_key(key));
        let mut has_changed = self.queues.len() < count;
        for (key, fractions) in current {
            let usages = self.queues.entry(key.clone()).or_default();
            for resource in fractions.keys() {
                usages.entry(resource.clone()).or_default();
            }
            usages.retain(|resource, usage| {
                let current = rounded(fractions.get(resource).copied().unwrap_or(0.0));
                has_changed |= usage.current != current;
                usage.current = current;
                current > 0.0 || rounded(usage.average) > 0.0
            });
        }
        has_changed
    }

    /// The averages at `date`, without zeros.
    pub(crate) fn averages(&mut self, date: Timestamp) -> Fractions {
        self.advance(date);
        let mut all = Fractions::new();
        for (key, usages) in &self.queues {
            for (resource, usage) in usages.iter().filter(|(_, usage)| rounded(usage.average) > 0.0) {
                all.entry(key.clone()).or_default().insert(resource.clone(), rounded(usage.average));
            }
        }
        all
    }

    /// Adds what an earlier leader saved, as if its last use had gone on until this history began. Says whether that
    /// use differs from the current one.
    pub(crate) fn add_earlier(&mut self, saved: &Saved) -> bool {
        let date = Timestamp::from_second(saved.date).unwrap_or(self.start);
        let [until_start, since_start] = [self.decay(date, self.start), self.decay(self.start, self.date)];
        let in_use = self.queues.values().flat_map(BTreeMap::values).filter(|it| it.current > 0.0).count();
        let (mut was_in_use, mut differs) = (0, false);
        for (key, entries) in &saved.queues {
            for &(index, average, current) in entries {
                let mut earlier =
                    Usage { average: f64::from(average) / PARTS, current: f64::from(current) / PARTS };
                earlier.advance(until_start);
                let usages = self.queues.entry(key.clone()).or_default();
                let usage = usages.entry(saved.resources[index].clone()).or_default();
                usage.average = (usage.average + earlier.average * since_start).min(1.0);
                differs |= usage.current != earlier.current;
                was_in_use += usize::from(current > 0);
            }
        }
        differs || in_use != was_in_use
    }

    /// The history as JSON, and how many queues it leaves out to fit a ConfigMap. Those have used the least.
    pub(crate) fn save(&mut self, date: Timestamp) -> (String, usize) {
        self.advance(date);
        let greatest = |usages: &BTreeMap<Name, Usage>| {
            usages.values().map(|it| parts(it.average.max(it.current))).max().unwrap_or(0)
        };
        let mut queues = Vec::from_iter(self.queues.iter().filter(|(_, usages)| greatest(usages) > 0));
        queues.sort_by_cached_key(|(_, usages)| std::cmp::Reverse(greatest(usages)));
        let mut kept = queues.len();
        loop {
            let mut saved = Saved {
                version: VERSION,
                date: date.as_second(),
                resources: Vec::new(),
                queues: BTreeMap::new(),
            };
            let mut indexes = BTreeMap::new();
            for &(key, usages) in &queues[..kept] {
                for (resource, usage) in usages {
                    let index = *indexes.entry(resource).or_insert_with(|| {
                        saved.resources.push(resource.clone());
                        saved.resources.len() - 1
                    });
                    let entry = (index, parts(usage.average), parts(usage.current));
                    saved.queues.entry(key.clone()).or_default().push(entry);
                }
            }
            let text = serde_json::json!(saved).to_string();
            if text.len() <= MAX_BYTES {
                return (text, queues.len() - kept);
            }
            kept = (kept * MAX_BYTES / text.len()).min(kept * 49 / 50);
        }
    }

    fn advance(&mut self, date: Timestamp) {
        let decay = self.decay(self.date, date);
        for usage in self.queues.values_mut().flat_map(BTreeMap::values_mut) {
            usage.advance(decay);
        }
        self.date = date;
    }

    /// What is left of a weight after the time between two dates. A clock that has been set back changes nothing.
    fn decay(&self, from: Timestamp, to: Timestamp) -> f64 {
        (-to.duration_since(from).as_secs_f64().max(0.0) / self.half_life.as_secs_f64()).exp2()
    }
}

impl Usage {
    fn advance(&mut self, decay: f64) {
        self.average = self.average * decay + self.current * (1.0 - decay);
    }
}

fn parts(fraction: f64) -> u32 {
    (fraction.min(1.0) * PARTS).round() as u32
}

fn rounded(fraction: f64) -> f64 {
    f64::from(parts(fraction)) / PARTS
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn at(hours: i64) -> Timestamp {
        Timestamp::from_second(hours * 3600).unwrap()
    }

    fn using(fraction: f64) -> Fractions {
        [("a".into(), [("cpu".into(), fraction)].into())].into()
    }

    #[test]
    fn the_average_goes_half_way_to_the_use_in_each_half_life_and_comes_to_rest() {
        let mut history = UsageHistory::new(HOUR, at(0));
        assert!(history.set_use(&using(0.8), at(0)));
        assert_eq!(history.averages(at(1)), using(0.4));
        assert!(!history.set_use(&using(0.8), at(1)));
        assert!(history.set_use(&using(0.0), at(2)));
        assert_eq!(history.averages(at(3)), using(0.3));
        assert_eq!(history.averages(at(1)), using(0.3), "the clock was set back");
        assert_eq!(history.averages(at(30)), Fractions::new());

        history.set_use(&using(7.0), at(30));
        assert_eq!(history.averages(at(31)), using(0.5));
        assert!(history.set_use(&Fractions::new(), at(31)));
        assert_eq!(history.averages(at(31)), Fractions::new(), "the queue was deleted");
    }

    #[test]
    fn a_later_history_goes_on_from_a_saved_one_however_late_it_reads_it() {
        let mut first = UsageHistory::new(HOUR, at(0));
        first.set_use(&using(0.8), at(0));
        let saved = Saved::parse(&first.save(at(1)).0).unwrap();
        for (current, read_at, wanted) in [(0.8, 2, 0.75), (0.8, 4, 0.75), (0.4, 2, 0.45), (0.4, 3, 0.45)] {
            let mut second = UsageHistory::new(HOUR, at(2));
            second.set_use(&using(current), at(2));
            second.averages(at(read_at));
            assert_eq!(second.add_earlier(&saved), current != 0.8);
            assert_eq!(second.averages(at(4)), using(wanted));
        }
    }

    #[test]
    fn version_1_is_read_and_damage_is_named() {
        let text = r#"{"version":1,"date":0,"resources":["cpu"],"queues":{"a":[[0,600000,200000]]}}"#;
        let mut history = UsageHistory::new(HOUR, at(1));
        history.add_earlier(&Saved::parse(text).unwrap());
        assert_eq!(history.averages(at(1)), using(0.4));
        for (from, to, wanted) in [
            ("\"version\":1", "\"version\":2", "it has version 2"),
            ("[0,", "[1,", "[1, 600000, 200000] of a is out of range"),
            ("600000", "1000001", "out of range"),
            ("600000", "-1", "invalid value"),
            ("\"date\":0", "\"date\":9000000000000000000", "date: "),
            ("}}", "", "EOF"),
        ] {
            let error = Saved::parse(&text.replace(from, to)).unwrap_err();
            assert!(error.contains(wanted), "{error}");
        }
    }

    #[test]
    fn five_thousand_queues_fit_and_past_the_size_those_that_used_least_are_left_out() {
        for (name_length, is_whole) in [(63, true), (253, false)] {
            let queue = |index: u32| {
                let resources = ["cpu", "memory", "pods", "ephemeral-storage", "nvidia.com/gpu"];
                let fractions = resources.map(|it| (it.into(), f64::from(index) / 5000.0));
                (format!("{index:0name_length$}").into(), fractions.into())
            };
            let mut history = UsageHistory::new(HOUR, at(0));
            history.set_use(&(1..=5000).map(queue).collect(), at(0));
            let (text, left_out) = history.save(at(1));
            let saved = Saved::parse(&text).unwrap();
            assert!(text.len() <= MAX_BYTES && (left_out == 0) == is_whole && left_out < 2450, "{left_out}");
            assert_eq!(saved.queues.len(), 5000 - left_out);
            assert_eq!(saved.queues.keys().next(), Some(&queue(left_out as u32 + 1).0));
        }
    }
}
