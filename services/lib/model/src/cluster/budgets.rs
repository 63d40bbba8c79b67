//! PodDisruptionBudgets, found by the pods that they cover.

use std::collections::BTreeMap;

use crate::{LabelSelector, Name, PodInfo, PodSelector, SelectorIndex};

/// A PodDisruptionBudget.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Budget {
    /// The pods in the budget's namespace that it covers.
    pub selector: LabelSelector,
    /// How many of those pods may be evicted now.
    pub allowed: u32,
}

#[derive(Debug, Default)]
pub(super) struct Budgets {
    /// By `NAMESPACE/NAME`.
    all: BTreeMap<Name, Budget>,
    index: SelectorIndex<Name>,
}

/// The pods that the budget with this key covers.
pub(super) fn selector_of(key: &str, budget: &Budget) -> PodSelector {
    let namespaces = vec![namespace_of(key).into()];
    PodSelector { labels: Some(budget.selector.clone()), namespaces, namespace_selector: None }
}

fn namespace_of(key: &str) -> &str {
    key.split_once('/').map_or(key, |(namespace, _)| namespace)
}

impl Budgets {
    pub(super) fn get(&self, key: &str) -> Option<&Budget> {
        self.all.get(key)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Name, &Budget)> {
        self.all.iter()
    }

    /// Returns the previous budget.
    pub(super) fn set(&mut self, key: &Name, budget: Option<Budget>) -> Option<Budget> {
        let before = self.all.remove(key);
        if before.as_ref().map(|it| &it.selector) != budget.as_ref().map(|it| &it.selector) {
            if let Some(before) = &before {
                self.index.remove(&selector_of(key, before), key);
            }
            if let Some(budget) = &budget {
                self.index.insert(&selector_of(key, budget), key);
            }
        }
        if let Some(budget) = budget {
            self.all.insert(key.clone(), budget);
        }
        before
    }

    /// The budgets that cover `pod`, with their keys.
    pub(super) fn of<'a>(&'a self, pod: &'a PodInfo) -> impl Iterator<Item = (&'a Name, &'a Budget)> {
        let candidates = self.index.candidates(&pod.namespace, &pod.labels).into_iter();
        candidates.filter_map(|key| self.all.get_key_value(key)).filter(|(key, budget)| {
            namespace_of(key) == pod.namespace && budget.selector.matches(&pod.labels)
        })
    }
}
