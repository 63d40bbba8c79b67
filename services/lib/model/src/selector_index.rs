//! Indexes that match selectors and labels without trying each against each.
//!
//! Both work on hashes of labels and namespaces, and on one `In` requirement of a selector. So they give
//! candidates, which the caller must still match.

use std::{collections::BTreeSet, hash::BuildHasher};

use foldhash::{HashMap, fast::FixedState};

use crate::{Labels, Name, Operator, PodSelector, Requirement};

/// In place of a hash: every label, or every namespace.
const ANY: u32 = 0;

fn hash(parts: (&str, &str)) -> u32 {
    (FixedState::default().hash_one(parts) as u32).max(ANY + 1)
}

fn namespace_hash(namespace: &str) -> u32 {
    hash((namespace, ""))
}

/// Every label that a pod is indexed under.
fn label_hashes(labels: &Labels) -> impl Iterator<Item = u32> {
    labels.iter().map(|(key, value)| hash((key, value))).chain([ANY])
}

/// Some lists of (label, namespace), of which each alone covers every pod that the selector matches.
fn covers(selector: &PodSelector) -> Vec<BTreeSet<(u32, u32)>> {
    let Some(labels) = &selector.labels else { return vec![BTreeSet::new()] };
    let namespaces = match selector.namespace_selector {
        Some(_) => vec![ANY],
        None => selector.namespaces.iter().map(|name| namespace_hash(name)).collect(),
    };
    let in_each_namespace = |label: u32| namespaces.iter().map(move |&namespace| (label, namespace));
    let cover = |Requirement { key, values, .. }: &Requirement| {
        values.iter().flat_map(|value| in_each_namespace(hash((key, value)))).collect()
    };
    let covers = Vec::from_iter(labels.0.iter().filter(|it| it.operator == Operator::In).map(cover));
    if covers.is_empty() { vec![in_each_namespace(ANY).collect()] } else { covers }
}

/// Things that have selectors, found by the labels of a pod.
#[derive(Debug)]
pub struct SelectorIndex<T>(HashMap<(u32, u32), Vec<T>>);

impl<T> Default for SelectorIndex<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T: Clone + PartialEq> SelectorIndex<T> {
    /// Indexes `item` under the requirement that the fewest others are indexed under.
    pub fn insert(&mut self, selector: &PodSelector, item: &T) {
        let indexed = |cover: &BTreeSet<_>| cover.iter().filter_map(|at| self.0.get(at)).map(Vec::len).sum();
        for at in covers(selector).into_iter().min_by_key::<usize, _>(indexed).unwrap_or_default() {
            self.0.entry(at).or_default().push(item.clone());
        }
    }

    /// Undoes [`insert`](Self::insert).
    pub fn remove(&mut self, selector: &PodSelector, item: &T) {
        for at in covers(selector).into_iter().flatten() {
            let Some(items) = self.0.get_mut(&at) else { continue };
            items.retain(|other| other != item);
            if items.is_empty() {
                self.0.remove(&at);
            }
        }
    }

    /// Everything whose selector matches such a pod, and perhaps more. In order, and without repeats.
    pub fn candidates(&self, namespace: &Name, labels: &Labels) -> Vec<&T>
    where
        T: Ord,
    {
        if self.0.is_empty() {
            return Vec::new();
        }
        let namespace = namespace_hash(namespace);
        let keys = label_hashes(labels).flat_map(|label| [(label, namespace), (label, ANY)]);
        sorted(keys.filter_map(|at| self.0.get(&at)).flatten())
    }

    /// Whether the index is empty.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Things that have a namespace and labels, found by a selector.
#[derive(Debug, Default)]
pub struct LabelIndex<T>(BTreeSet<(u32, u32, T)>);

/// `T::default()` must be the least.
impl<T: Clone + Ord + Default> LabelIndex<T> {
    /// Indexes `item` under each of its labels.
    pub fn insert(&mut self, namespace: &Name, labels: &Labels, item: &T) {
        let namespace = namespace_hash(namespace);
        self.0.extend(label_hashes(labels).map(|label| (label, namespace, item.clone())));
    }

    /// Undoes [`insert`](Self::insert).
    pub fn remove(&mut self, namespace: &Name, labels: &Labels, item: &T) {
        let namespace = namespace_hash(namespace);
        for label in label_hashes(labels) {
            self.0.remove(&(label, namespace, item.clone()));
        }
    }

    /// Everything that the selector matches, and perhaps more. In order, and without repeats.
    pub fn candidates(&self, selector: &PodSelector) -> Vec<&T> {
        let covers = covers(selector);
        // The smallest is found without counting the largest, which may be every pod.
        let mut limit = if covers.len() == 1 { usize::MAX } else { 16 };
        loop {
            for cover in &covers {
                if limit == usize::MAX || self.indexed_under(cover).nth(limit).is_none() {
                    return sorted(self.indexed_under(cover));
                }
            }
            limit *= 4;
        }
    }

    /// Whether the index is empty.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn indexed_under<'a>(&'a self, cover: &BTreeSet<(u32, u32)>) -> impl Iterator<Item = &'a T> {
        cover.iter().flat_map(|&(label, namespace)| {
            let later = self.0.range((label, namespace, T::default())..);
            later
                .take_while(move |it| it.0 == label && (namespace == ANY || it.1 == namespace))
                .map(|it| &it.2)
        })
    }
}

fn sorted<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_unstable();
    items.dedup();
    items
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::{Cluster, LabelSelector};

    fn name(rng: &mut Rng) -> Name {
        rng.u8(..3).to_string().into()
    }

    fn selector(rng: &mut Rng) -> PodSelector {
        let requirement = |rng: &mut Rng| Requirement {
            key: name(rng),
            operator: [Operator::In, Operator::In, Operator::NotIn, Operator::Exists][rng.usize(..4)],
            values: (0..rng.u8(..3)).map(|_| name(rng)).collect(),
        };
        PodSelector {
            labels: (rng.u8(..9) > 0)
                .then(|| LabelSelector((0..rng.u8(..3)).map(|_| requirement(rng)).collect())),
            namespaces: (0..rng.u8(..3)).map(|_| name(rng)).collect(),
            namespace_selector: (rng.u8(..4) == 0).then(LabelSelector::default),
        }
    }

    #[test]
    fn both_indexes_give_every_match_and_forget_what_is_removed() {
        let rng = &mut Rng::with_seed(1);
        let cluster = Cluster::default();
        let mut matches = 0;
        let selectors = Vec::from_iter((0..100).map(|_| selector(rng)));
        let pods: Vec<(Name, Labels)> = (0..100)
            .map(|_| (name(rng), (0..rng.u8(..4)).map(|_| (name(rng), name(rng))).collect()))
            .collect();
        let (mut by_selector, mut by_label) = (SelectorIndex::default(), LabelIndex::default());
        for (index, (selector, (namespace, labels))) in selectors.iter().zip(&pods).enumerate() {
            by_selector.insert(selector, &index);
            by_label.insert(namespace, labels, &index);
        }
        for (s, selector) in selectors.iter().enumerate() {
            for (p, (namespace, labels)) in pods.iter().enumerate() {
                if selector.matches(namespace, labels, &cluster) {
                    assert!(by_selector.candidates(namespace, labels).contains(&&s));
                    assert!(by_label.candidates(selector).contains(&&p));
                    matches += 1;
                }
            }
        }
        assert!(matches > 1000, "{matches}");
        for (index, (selector, (namespace, labels))) in selectors.iter().zip(&pods).enumerate() {
            by_selector.remove(selector, &index);
            by_label.remove(namespace, labels, &index);
        }
        assert!(by_selector.is_empty() && by_label.is_empty());
    }

    #[test]
    fn a_label_that_every_pod_has_makes_no_candidates() {
        let (mut by_selector, mut by_label) = (SelectorIndex::default(), LabelIndex::default());
        let labels =
            |app: usize| Labels::from([("all".into(), "x".into()), ("app".into(), app.to_string().into())]);
        let selector = |app| {
            let each = Vec::from_iter(
                labels(app).iter().map(|(key, value)| Requirement::one_of(key.clone(), [value.clone()])),
            );
            PodSelector {
                labels: Some(LabelSelector(each)),
                namespaces: vec!["ns".into()],
                namespace_selector: None,
            }
        };
        for app in 0..1000 {
            by_selector.insert(&selector(app), &app);
            by_label.insert(&"ns".into(), &labels(app), &app);
        }
        assert_eq!(by_label.candidates(&selector(7)), [&7]);
        assert_eq!(by_selector.candidates(&"ns".into(), &labels(7)), [&0, &7]);
    }
}
