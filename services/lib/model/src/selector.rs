//! Node and label selectors, with Kubernetes' meanings.

use crate::{Labels, Name, Node};

/// Matches labels if all of its requirements hold, and so any if it has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LabelSelector(pub Vec<Requirement>);

/// Matches a node if any of its terms does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NodeSelector {
    /// The alternatives.
    pub terms: Vec<NodeSelectorTerm>,
}

/// Matches a node if it has requirements and all of them hold.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct NodeSelectorTerm {
    /// Requirements on labels.
    pub labels: Vec<Requirement>,
    /// Requirements on fields. The only field is `metadata.name`.
    pub fields: Vec<Requirement>,
}

/// One expression of a selector.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Requirement {
    /// The label or field.
    pub key: Name,
    /// How the value is compared.
    pub operator: Operator,
    /// What the value is compared with.
    pub values: Vec<Name>,
}

/// The comparisons of a selector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operator {
    /// Present, and one of the values.
    In,
    /// Absent, or none of the values.
    NotIn,
    /// Present.
    Exists,
    /// Absent.
    DoesNotExist,
    /// An integer greater than the one value.
    Gt,
    /// An integer less than the one value.
    Lt,
    /// An operator from a newer Kubernetes. It matches nothing, so the constraint is not ignored.
    Unknown,
}

impl LabelSelector {
    /// Whether every requirement holds for `labels`.
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.holds(labels.get(&requirement.key)))
    }
}

impl NodeSelector {
    /// Whether any term holds for `node`.
    pub fn matches(&self, node: &Node) -> bool {
        self.terms.iter().any(|term| term.matches(node))
    }
}

impl NodeSelectorTerm {
    /// Whether the term has requirements, and all of them hold for `node`.
    pub fn matches(&self, node: &Node) -> bool {
        !(self.labels.is_empty() && self.fields.is_empty())
            && self.labels.iter().all(|label| label.holds(node.labels.get(&label.key)))
            && self.fields.iter().all(|field| field.key == "metadata.name" && field.holds(Some(&node.name)))
    }
}

impl Requirement {
    /// The label is present, and one of `values`.
    pub fn one_of(key: impl Into<Name>, values: impl IntoIterator<Item = impl Into<Name>>) -> Self {
        Self { key: key.into(), operator: Operator::In, values: values.into_iter().map(Into::into).collect() }
    }

    fn holds(&self, value: Option<&Name>) -> bool {
        let listed = || value.is_some_and(|value| self.values.contains(value));
        let integers = || match self.values.as_slice() {
            [bound] => value?.parse::<i64>().ok().zip(bound.parse::<i64>().ok()),
            _ => None,
        };
        match self.operator {
            Operator::In => listed(),
            Operator::NotIn => !listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => integers().is_some_and(|(value, bound)| value > bound),
            Operator::Lt => integers().is_some_and(|(value, bound)| value < bound),
            Operator::Unknown => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Operator::*, *};

    fn requirement(key: &str, operator: Operator, values: &[&str]) -> Requirement {
        Requirement { key: key.into(), operator, values: values.iter().copied().map(Name::from).collect() }
    }

    fn matches(terms: Vec<NodeSelectorTerm>) -> bool {
        let labels = [("zone".into(), "a".into()), ("cores".into(), "8".into())].into();
        NodeSelector { terms }.matches(&Node { name: "n1".into(), labels, ..Node::default() })
    }

    fn on_labels(labels: Vec<Requirement>) -> NodeSelectorTerm {
        NodeSelectorTerm { labels, fields: vec![] }
    }

    #[test]
    fn operators_have_their_kubernetes_meanings() {
        for (key, operator, values, want) in [
            ("zone", In, &["b", "a"][..], true),
            ("rack", In, &[""], false),
            ("zone", NotIn, &["a"], false),
            ("rack", NotIn, &["a"], true),
            ("zone", Exists, &[], true),
            ("zone", DoesNotExist, &[], false),
            ("cores", Gt, &["7"], true),
            ("cores", Gt, &["8"], false),
            ("cores", Lt, &["10"], true),
            ("zone", Lt, &["10"], false),
            ("cores", Lt, &["10", "11"], false),
            ("zone", Unknown, &["a"], false),
        ] {
            let got = matches(vec![on_labels(vec![requirement(key, operator, values)])]);
            assert_eq!(got, want, "{key} {operator:?} {values:?}");
        }
    }

    #[test]
    fn terms_are_alternatives_and_requirements_all_hold() {
        let (yes, no) = (requirement("zone", Exists, &[]), requirement("rack", Exists, &[]));
        assert!(matches(vec![on_labels(vec![no.clone()]), on_labels(vec![yes.clone()])]));
        assert!(!matches(vec![on_labels(vec![yes, no])]));
        assert!(!matches(vec![on_labels(vec![])]));
        assert!(!matches(vec![]));
    }

    #[test]
    fn the_only_field_is_the_name() {
        let on = |key, name| {
            vec![NodeSelectorTerm { labels: vec![], fields: vec![requirement(key, In, &[name])] }]
        };
        assert!(matches(on("metadata.name", "n1")));
        assert!(!matches(on("metadata.name", "n2")));
        assert!(!matches(on("metadata.uid", "n1")));
    }
}
