//! Finds a value's line. Only a file with a fault is read again for this.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::Spanned;

/// A value's children, by key or index.
#[derive(Default)]
struct Outline(Vec<(String, Spanned<Outline>)>);

/// The line of as much of the JSON `pointer` as exists. Its first step is the index of a document.
pub(super) fn of(text: &str, pointer: &str) -> Option<u64> {
    let documents = Outline(numbered(super::yaml(text).ok()?));
    let (mut outline, mut line) = (&documents, None);
    for step in pointer.split('/').skip(1) {
        let Some((_, child)) = outline.0.iter().find(|(key, _)| super::step(key)[1..] == *step) else {
            break;
        };
        (outline, line) = (&child.value, Some(child.referenced.line()));
    }
    line
}

fn numbered(items: Vec<Spanned<Outline>>) -> Vec<(String, Spanned<Outline>)> {
    items.into_iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect()
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! scalars {
    ($($method:ident($($kind:ty)?)),*) => {
        $(fn $method<E: Error>(self $(, _: $kind)?) -> Result<Self, E> {
            Ok(self)
        })*
    };
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("anything")
    }

    scalars!(
        visit_unit(),
        visit_none(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(numbered)
            .map(Self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Self)
    }
}
