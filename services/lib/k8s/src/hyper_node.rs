//! Volcano's HyperNodes, which describe the network as a tree of sets of nodes.

use kube::api::{ApiResource, GroupVersionKind};
use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, de::IgnoredAny};
use ullage_model::{LabelSelector, Name, Node};

use crate::{
    Decode, Kind, Object,
    object::name_of,
    raw::{RawLabelSelector, fields},
};

/// Each of these is tried on every node, so one HyperNode may have only so many.
const MAX_PATTERNS: usize = 64;
/// The most memory for one compiled regular expression, and for the states that it caches.
const MAX_REGEX_BYTES: usize = 128 << 10;

/// The fields of a HyperNode that Ullage reads.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct HyperNode {
    /// The HyperNode's name.
    pub name: Name,
    /// The lower the tier, the closer the nodes are to each other.
    pub tier: i64,
    /// A name for the tier. It may be empty.
    pub tier_name: Name,
    /// The names of the nodes that are listed one by one.
    pub nodes: Vec<Name>,
    /// The names of the HyperNodes directly below this one.
    pub children: Vec<Name>,
    /// What is wrong with the first member that selects nothing because it is invalid.
    pub invalid_member: Option<String>,
    patterns: Vec<Pattern>,
}

/// What a gang or a subgroup asks of the HyperNodes that it is placed in.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NetworkTopology {
    /// The lowest tier that fits, or any nodes.
    Preferred,
    /// One HyperNode of at most this tier.
    UpToTier(i64),
    /// One HyperNode of at most the tier that has this name.
    UpToTierNamed(Name),
}

#[derive(Clone, Debug)]
enum Pattern {
    Name(Regex),
    Labels(LabelSelector),
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Name(a), Self::Name(b)) => a.as_str() == b.as_str(),
            (Self::Labels(a), Self::Labels(b)) => a == b,
            _ => false,
        }
    }
}

impl HyperNode {
    /// Whether any member is a regular expression or a label selector.
    pub fn has_patterns(&self) -> bool {
        !self.patterns.is_empty()
    }

    /// Whether one of those selects the node.
    pub fn matches(&self, node: &Node) -> bool {
        self.patterns.iter().any(|pattern| match pattern {
            Pattern::Name(regex) => regex.is_match(node.name.as_bytes()),
            Pattern::Labels(selector) => selector.matches(&node.labels),
        })
    }

    fn add_member(&mut self, Member { kind, selector }: Member) -> Result<(), String> {
        let MemberSelector { exact_match, regex_match, label_match } = selector;
        let pattern = match (kind.as_str(), exact_match, regex_match, label_match) {
            ("Node", Some(exact), None, None) => {
                self.nodes.push(exact.name);
                return Ok(());
            }
            ("HyperNode", Some(exact), None, None) => {
                self.children.push(exact.name);
                return Ok(());
            }
            ("Node", ..) if self.patterns.len() == MAX_PATTERNS => {
                return Err(format!("at most {MAX_PATTERNS} members may have a regexMatch or a labelMatch"));
            }
            ("Node", None, Some(regex), None) => Pattern::Name(compile(&regex.pattern)?),
            ("Node", None, None, Some(labels)) => match labels.checked()? {
                selector if selector.0.is_empty() => return Err("its labelMatch is empty".into()),
                selector => Pattern::Labels(selector),
            },
            ("Node", ..) => {
                return Err("it needs exactly one of exactMatch, regexMatch and labelMatch".into());
            }
            ("HyperNode", ..) => return Err("a HyperNode can be selected only by exactMatch".into()),
            (other, ..) => return Err(format!("its type must be Node or HyperNode, not {other:?}")),
        };
        self.patterns.push(pattern);
        Ok(())
    }
}

/// Node names are ASCII, and so are the character classes of Go's regular expressions.
fn compile(pattern: &str) -> Result<Regex, String> {
    let mut builder = RegexBuilder::new(pattern);
    builder.unicode(false).size_limit(MAX_REGEX_BYTES).dfa_size_limit(MAX_REGEX_BYTES);
    builder.build().map_err(|error| {
        // The lines before the last repeat the pattern.
        let text = error.to_string();
        format!(
            "its regexMatch is invalid: {}",
            text.lines().last().unwrap_or_default().trim_start_matches("error: ")
        )
    })
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    tier: Option<i64>,
    tier_name: Name,
    members: Option<Vec<Member>>,
}

fields! {
    struct Member {
        #[serde(rename = "type")]
        kind: Name,
        selector: MemberSelector,
    }
    struct MemberSelector {
        exact_match: Option<ExactMatch>,
        regex_match: Option<RegexMatch>,
        label_match: Option<RawLabelSelector>,
    }
    struct ExactMatch {
        name: Name,
    }
    struct RegexMatch {
        pattern: String,
    }
}

impl Kind for HyperNode {
    fn resource() -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk("topology.volcano.sh", "v1alpha1", "HyperNode"))
    }
}

impl Decode for HyperNode {
    type Spec = Spec;
    type Status = IgnoredAny;

    fn decode(Object { metadata, spec, .. }: Object<Spec, IgnoredAny>) -> Result<Self, String> {
        let tier = spec.tier.ok_or("spec.tier is missing")?;
        let mut hyper_node =
            Self { name: name_of(&metadata.name), tier, tier_name: spec.tier_name, ..Self::default() };
        for (index, member) in spec.members.into_iter().flatten().enumerate() {
            if let Err(why) = hyper_node.add_member(member) {
                hyper_node
                    .invalid_member
                    .get_or_insert(format!("spec.members[{index}] selects nothing, as {why}"));
            }
        }
        Ok(hyper_node)
    }
}
