//! Turns the protocol's steps into adds, updates and deletes, by remembering which keys exist.

use std::collections::VecDeque;

use foldhash::HashSet;
use ullage_model::Name;

use super::{Event, protocol::Step};

/// An object's key, and the object or why it cannot be read.
pub(super) type Read<K> = (Name, Result<K, String>);

pub(super) struct KeyTracker<K> {
    keys: HashSet<Name>,
    /// The keys in the pages so far of a list that is under way. Objects are passed on page by page, so a
    /// second list costs no second copy of them.
    listed: HashSet<Name>,
    pub(super) events: VecDeque<Event<K>>,
}

impl<K> Default for KeyTracker<K> {
    fn default() -> Self {
        Self { keys: HashSet::default(), listed: HashSet::default(), events: VecDeque::new() }
    }
}

impl<K> KeyTracker<K> {
    pub(super) fn step(&mut self, step: Step<Read<K>>) {
        match step {
            Step::Page { objects, first, last } => {
                if first {
                    self.listed.clear();
                }
                self.listed.extend(objects.iter().map(|(key, _)| key.clone()));
                objects.into_iter().for_each(|object| self.apply(object));
                if last {
                    // The API server sends no delete for what vanished while nobody watched.
                    let listed = std::mem::take(&mut self.listed);
                    self.events.extend(self.keys.extract_if(|key| !listed.contains(key)).map(Event::Deleted));
                    self.events.push_back(Event::Synced);
                }
            }
            Step::Applied(object) => self.apply(object),
            Step::Deleted((key, _)) => self.delete(key),
            Step::Alive => self.events.push_back(Event::Alive),
        }
    }

    fn apply(&mut self, (key, object): Read<K>) {
        match object {
            Ok(object) if self.keys.insert(key.clone()) => self.events.push_back(Event::Added(object)),
            Ok(object) => self.events.push_back(Event::Updated(object)),
            Err(_) => {
                self.delete(key);
                self.events.push_back(Event::Skipped);
            }
        }
    }

    fn delete(&mut self, key: Name) {
        if self.keys.remove(&key) {
            self.events.push_back(Event::Deleted(key));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn after_lost_and_repeated_events_a_complete_list_leaves_the_consumer_with_the_servers_objects() {
        // A value of 0 stands for an object that cannot be read.
        let read = |(key, &value): (&Name, &u8)| {
            (key.clone(), if value == 0 { Err(String::new()) } else { Ok((key.clone(), value)) })
        };
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut server, mut consumer, mut tracker) =
                (BTreeMap::new(), BTreeMap::new(), KeyTracker::default());
            for round in (0..10).rev() {
                for _ in 0..rng.u8(..8) {
                    let (key, value, is_delete) =
                        (Name::from(rng.u8(..6).to_string()), rng.u8(..4), rng.u8(..3) == 0);
                    let _ = if is_delete { server.remove(&key) } else { server.insert(key.clone(), value) };
                    for _ in 0..rng.u8(..3) {
                        tracker.step(if is_delete { Step::Deleted } else { Step::Applied }(read((
                            &key, &value,
                        ))));
                    }
                }
                let pages = server.len() / 2 + 1;
                let pages_before_410 = if round == 0 { pages } else { rng.usize(..=pages) };
                for page in 0..pages_before_410 {
                    let objects = server.iter().skip(2 * page).take(2).map(read).collect();
                    tracker.step(Step::Page { objects, first: page == 0, last: page + 1 == pages });
                }
            }
            for event in tracker.events {
                match event {
                    Event::Added((key, value)) => {
                        assert_eq!(consumer.insert(key, value), None, "seed {seed}")
                    }
                    Event::Updated((key, value)) => {
                        assert!(consumer.insert(key, value).is_some(), "seed {seed}")
                    }
                    Event::Deleted(key) => assert!(consumer.remove(&key).is_some(), "seed {seed}"),
                    _ => {}
                }
            }
            server.retain(|_, value| *value > 0);
            assert_eq!(consumer, server, "seed {seed}");
        }
    }
}
