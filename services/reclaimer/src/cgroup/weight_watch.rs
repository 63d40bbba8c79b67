//! Undoes the kubelet's writes to a cgroup's weight as they happen.
//!
//! A busy cgroup that has had a higher weight for half a second goes on delaying its siblings for seconds. After a few
//! milliseconds it does not. So the next sample would be too late.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
};

use notify::{Event, RecommendedWatcher, RecursiveMode, Watcher};

use super::{Error, Weight};

/// Two reclaimers that want different weights, as during an upgrade, must not keep a CPU busy between them.
const MAX_EVENTS_PER_SAMPLE: u32 = 16;

/// Keeps one cgroup's weight until it is dropped.
pub(crate) struct WeightWatch {
    wanted: Arc<Mutex<Wanted>>,
    /// Without inotify, each sample still corrects the weight.
    _watcher: Option<RecommendedWatcher>,
}

struct Wanted {
    dir: PathBuf,
    is_v2: bool,
    weight: Weight,
    events_left: u32,
}

impl WeightWatch {
    /// Writes nothing before [`set`](Self::set).
    pub(super) fn new(dir: PathBuf, is_v2: bool) -> Self {
        let file = dir.join(Weight::file(is_v2));
        let wanted = Arc::new(Mutex::new(Wanted { dir, is_v2, weight: Weight::LOWEST, events_left: 0 }));
        let shared = wanted.clone();
        let watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
            let mut wanted = shared.lock().unwrap_or_else(PoisonError::into_inner);
            if event.is_ok_and(|it| it.kind.is_modify()) && wanted.events_left > 0 {
                wanted.events_left -= 1;
                // The next sample makes the same write, and reports its failure.
                let _ = wanted.weight.set_on(&wanted.dir, wanted.is_v2);
            }
        })
        .and_then(|mut watcher| watcher.watch(&file, RecursiveMode::NonRecursive).map(|()| watcher))
        .inspect_err(|error| tracing::warn!(%error, "cannot watch the weight of Burstable pods"));
        Self { wanted, _watcher: watcher.ok() }
    }

    pub(crate) fn set(&self, weight: Weight) -> Result<(), Error> {
        let mut wanted = self.wanted.lock().unwrap_or_else(PoisonError::into_inner);
        (wanted.weight, wanted.events_left) = (weight, MAX_EVENTS_PER_SAMPLE);
        weight.set_on(&wanted.dir, wanted.is_v2)
    }
}

impl Drop for WeightWatch {
    /// The watcher's thread ends a little later.
    fn drop(&mut self) {
        self.wanted.lock().unwrap_or_else(PoisonError::into_inner).events_left = 0;
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, thread::sleep, time::Duration};

    use super::*;

    #[test]
    fn another_writers_weight_is_undone_without_a_sample() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("cpu.shares");
        fs::write(&file, "460").unwrap();
        let watch = WeightWatch::new(dir.path().into(), false);
        watch.set(Weight::LOWEST).unwrap();
        fs::write(&file, "7").unwrap();
        let is_undone = |_| {
            sleep(Duration::from_millis(5));
            fs::read_to_string(&file).unwrap() == "2"
        };
        assert!((0..2000).any(is_undone));

        drop(watch);
        fs::write(&file, "460").unwrap();
        assert!(!(0..10).any(is_undone));
    }
}
