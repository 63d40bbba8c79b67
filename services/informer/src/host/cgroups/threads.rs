//! How long a pod's threads wait for a CPU, from their `schedstat`.
//!
//! A pod may have thousands of threads, and each is a file to open. So a few of the busiest are followed, and the
//! others are tried in turn.

use std::{cmp::Reverse, fs, path::Path};

const FOLLOWED: usize = 6;
const TRIED: usize = 4;

#[derive(Default)]
pub(super) struct Threads {
    /// Each thread's id, with its last reading.
    read: Vec<(u32, Times)>,
    untried: Vec<u32>,
}

/// Nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Times {
    pub(super) ran: u64,
    pub(super) waited: u64,
}

impl Threads {
    /// The sum over some threads since the last call, or `None` if no thread was read both times. `list` is the name of
    /// the file that lists a cgroup's threads.
    pub(super) fn read(&mut self, dir: &Path, list: &str) -> Option<Times> {
        let reread = |&(id, before): &(u32, Times)| {
            let now = times(id)?;
            let since = Times {
                ran: now.ran.checked_sub(before.ran)?,
                waited: now.waited.checked_sub(before.waited)?,
            };
            Some((id, now, since))
        };
        let mut threads = Vec::from_iter(self.read.iter().filter_map(reread));
        let sum = threads
            .iter()
            .map(|it| it.2)
            .reduce(|a, b| Times { ran: a.ran + b.ran, waited: a.waited + b.waited });
        threads.sort_by_key(|(.., since)| Reverse(since.ran + since.waited));
        self.read = threads.into_iter().take(FOLLOWED).map(|(id, now, _)| (id, now)).collect();

        if self.untried.is_empty() {
            add_threads(dir, list, &mut self.untried);
        }
        while self.read.len() < FOLLOWED + TRIED
            && let Some(id) = self.untried.pop()
        {
            if self.read.iter().all(|(known, _)| *known != id) {
                self.read.extend(times(id).map(|now| (id, now)));
            }
        }
        sum
    }
}

/// A cgroup lists threads by their ids in the reader's PID namespace, so this is the reader's own `/proc`.
fn times(id: u32) -> Option<Times> {
    let text = fs::read_to_string(format!("/proc/{id}/schedstat")).ok()?;
    let mut numbers = text.split(' ').map(|number| number.parse().ok());
    Some(Times { ran: numbers.next()??, waited: numbers.next()?? })
}

fn add_threads(dir: &Path, list: &str, ids: &mut Vec<u32>) {
    ids.extend(
        fs::read_to_string(dir.join(list))
            .unwrap_or_default()
            .lines()
            .filter_map(|id| id.parse::<u32>().ok()),
    );
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            add_threads(&entry.path(), list, ids);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{process::Command, thread::sleep, time::Duration};

    use super::*;

    #[test]
    fn a_busy_thread_among_many_is_found_and_followed() {
        let start = |script| Command::new("sh").args(["-c", script]).spawn().unwrap();
        let mut processes = vec![start("while :; do :; done")];
        processes.extend((0..20).map(|_| start("exec sleep 60")));
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("main")).unwrap();
        let ids = String::from_iter(processes.iter().map(|it| format!("{}\n", it.id())));
        fs::write(dir.path().join("main/tasks"), ids).unwrap();

        let mut threads = Threads::default();
        let first = threads.read(dir.path(), "tasks");
        let is_found = (0..500).any(|_| {
            sleep(Duration::from_millis(20));
            let has_run = threads.read(dir.path(), "tasks").is_some_and(|sum| sum.ran > 0);
            assert!(threads.read.len() <= FOLLOWED + TRIED);
            has_run && threads.read[0].0 == processes[0].id()
        });
        for process in &mut processes {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
        assert_eq!((first, is_found, threads.read(dir.path(), "tasks")), (None, true, None));
    }
}
