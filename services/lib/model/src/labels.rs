//! Labels.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{Name, shared::pooled};

/// An object's labels, sorted by key. They are a list because an object has few, and a tree would take several times the memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "BTreeMap<Name, Name>")]
pub struct Labels(Vec<(Name, Name)>);

pooled!(Labels);

impl Labels {
    /// An empty set of labels.
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    /// The value for `key`.
    pub fn get(&self, key: &str) -> Option<&Name> {
        self.0.binary_search_by(|(other, _)| other.as_str().cmp(key)).ok().map(|index| &self.0[index].1)
    }

    /// Whether `key` has a value.
    pub fn contains_key(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// Each key with its value, by key.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Name, &Name)> + Clone {
        self.0.iter().map(|(key, value)| (key, value))
    }

    /// Whether there are no labels.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl From<BTreeMap<Name, Name>> for Labels {
    fn from(labels: BTreeMap<Name, Name>) -> Self {
        let mut list = Vec::with_capacity(labels.len());
        list.extend(labels);
        Self(list)
    }
}

impl<const N: usize> From<[(Name, Name); N]> for Labels {
    fn from(labels: [(Name, Name); N]) -> Self {
        labels.into_iter().collect()
    }
}

/// The last value of a repeated key counts.
impl FromIterator<(Name, Name)> for Labels {
    fn from_iter<I: IntoIterator<Item = (Name, Name)>>(labels: I) -> Self {
        BTreeMap::from_iter(labels).into()
    }
}

impl Extend<(Name, Name)> for Labels {
    fn extend<I: IntoIterator<Item = (Name, Name)>>(&mut self, more: I) {
        *self = self.0.drain(..).chain(more).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels<const N: usize>(pairs: [(&str, &str); N]) -> Labels {
        pairs.map(|(key, value)| (key.into(), value.into())).into()
    }

    #[test]
    fn order_does_not_matter_and_the_last_value_counts() {
        let mut some = labels([("c", "1"), ("a", "2"), ("c", "3")]);
        some.extend([("b".into(), "4".into()), ("a".into(), "5".into())]);
        assert_eq!(some, labels([("a", "5"), ("b", "4"), ("c", "3")]));
        assert_eq!(["a", "c", "d"].map(|key| some.get(key).map(Name::as_str)), [Some("5"), Some("3"), None]);
    }
}
