//! The interface of unit plugins, and their errors.

use ullage_model::{Cluster, Name, Unit, derived_labels::tier_of_key};

use crate::Domain;

/// An argument that is the key of a label, or the name of a resource.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Key(pub Name);

impl TryFrom<String> for Key {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_plain =
            !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_./".contains(&b));
        if is_plain {
            Ok(Self(text.into()))
        } else {
            Err("expected a name of letters, digits, '-', '_', '.' and '/'")
        }
    }
}

/// Why a plugin can offer a unit no nodes. The text is for users.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The cluster lacks suitable nodes. More might help.
    NoFit(String),
    /// The unit cannot be placed as it is.
    Refused(String),
    /// The plugin could not do its work, and may be able to soon.
    Failed(String),
}

impl Refusal {
    /// For members on nodes that do not share the `required` topology keys.
    pub(crate) fn not_in_one_domain(required: &[Name]) -> Self {
        let domain = describe(required, "one domain of", "one");
        Self::Refused(format!("the members already placed are not in {domain}"))
    }

    /// For a cluster in which no node has the `required` topology keys.
    pub(crate) fn no_domain(required: &[Name]) -> Self {
        Self::NoFit(format!("no node {}", describe(required, "has the labels", "is in a")))
    }
}

/// Names the plain label keys among `required`, and the tiers of HyperNodes that the others stand for.
fn describe(required: &[Name], before_keys: &str, before_tier: &str) -> String {
    let keys = Vec::from_iter(required.iter().map(Name::as_str).filter(|key| tier_of_key(key).is_none()));
    let mut phrases = Vec::new();
    if !keys.is_empty() {
        phrases.push(format!("{before_keys} {}", keys.join(", ")));
    }
    for tier in required.iter().filter_map(|key| tier_of_key(key)) {
        phrases.push(format!("{before_tier} HyperNode of tier {tier} or lower"));
    }
    phrases.join(" and ")
}

/// Why a plugin could not be registered or enabled.
#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    /// The name is taken.
    #[error("unit plugin {0:?} is listed twice")]
    Repeated(Name),
    /// No factory has this name.
    #[error("there is no unit plugin {name:?}; the plugins are {known}")]
    Unknown {
        /// The name asked for.
        name: Name,
        /// The registered names.
        known: String,
    },
    /// The arguments are not the plugin's.
    #[error("unit plugin {0:?} has bad arguments: {1}")]
    BadArguments(Name, serde_json::Error),
}

/// Steers where units go. Every plugin locates, in order, and then every plugin groups.
///
/// A plugin that does not apply to a unit returns what it was given, as the default methods do.
pub trait UnitPlugin: Send {
    /// Narrows the nodes that the unit may use.
    fn locate(&mut self, _unit: &Unit, _cluster: &Cluster, located: Domain) -> Result<Domain, Refusal> {
        Ok(located)
    }

    /// Splits a domain into domains, in the order to try them.
    fn group(&mut self, _unit: &Unit, _cluster: &Cluster, domain: Domain) -> Result<Vec<Domain>, Refusal> {
        Ok(vec![domain])
    }
}
