//! Finds where a value is written. The file is read again for this, which is seldom needed.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;
use serde_saphyr::Spanned;

use super::kubectl::is_text;

/// A value's children, by key or index.
#[derive(Default)]
struct Outline(Vec<(String, Spanned<Outline>)>);

/// The line of as much of the JSON `pointer` as exists. Its first step is the index of a document.
pub(super) fn line_of(text: &str, pointer: &str) -> Option<u64> {
    let documents = Outline(numbered(super::yaml(text).ok()?));
    let mut outline = &documents;
    let mut line = None;
    for step in pointer.split('/').skip(1) {
        let Some((_, child)) = outline.0.iter().find(|(key, _)| super::step(key)[1..] == *step) else {
            break;
        };
        outline = &child.value;
        line = Some(child.referenced.line());
    }
    line
}

/// kubectl does not quote text such as the commit `5e12345`, which the parser makes `.inf`, or `oN`. This puts it back.
pub(super) fn with_text_restored(mut documents: Vec<Value>, text: &str) -> Vec<Value> {
    if documents.iter().any(has_overflow) || text.split(|it: char| !it.is_alphanumeric()).any(is_text) {
        let outlines: Vec<Spanned<Outline>> = super::yaml(text).unwrap_or_default();
        for (document, outline) in documents.iter_mut().zip(&outlines) {
            restore(document, outline, text);
        }
    }
    documents
}

fn has_overflow(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_overflow),
        Value::Object(fields) => fields.values().any(has_overflow),
        _ => value == ".inf" || value == "-.inf",
    }
}

fn restore(value: &mut Value, outline: &Spanned<Outline>, text: &str) {
    let span = outline.defined.span();
    let written = || text.get(span.byte_offset()? as usize..)?.get(..span.byte_len()? as usize);
    if value.is_string()
        && has_overflow(value)
        && let Some(written) = written().filter(|it| it.parse::<f64>().is_ok())
    {
        *value = written.into();
    }
    if value.is_boolean()
        && let Some(written) = written().filter(|it| is_text(it))
    {
        *value = written.into();
    }
    for (index, (key, child)) in outline.value.0.iter().enumerate() {
        let part = if value.is_array() { value.get_mut(index) } else { value.get_mut(key) };
        if let Some(part) = part {
            restore(part, child, text);
        }
    }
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
