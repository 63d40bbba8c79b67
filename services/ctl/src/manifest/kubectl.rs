//! Where kubectl reads YAML otherwise than the parser does.

use serde_json::Value;

/// kubectl takes these for booleans in lower case, in upper case and capitalised. The parser takes any mix of cases.
const BOOLEANS: [&str; 6] = ["true", "false", "yes", "no", "on", "off"];
/// Up to here a float holds every whole number.
const MAX_WHOLE: f64 = (1_u64 << 53) as f64;

/// Whether the parser takes this unquoted word for a boolean, and kubectl for text.
pub(super) fn is_text(word: &str) -> bool {
    BOOLEANS.iter().any(|it| it.eq_ignore_ascii_case(word))
        && word != word.to_ascii_uppercase()
        && word[1..] != word[1..].to_ascii_lowercase()
}

/// kubectl sends `3.0` and `1.00068e+09` as whole numbers.
pub(super) fn make_numbers_whole(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_numbers_whole),
        Value::Object(fields) => fields.values_mut().for_each(make_numbers_whole),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().filter(|it| it.fract() == 0.0 && it.abs() <= MAX_WHOLE) {
                *value = (whole as i64).into();
            }
        }
        _ => {}
    }
}

/// The first line with a `<<` that follows another field of its mapping. In YAML that field wins, and in kubectl the `<<`.
pub(super) fn late_merge_key(text: &str) -> Option<usize> {
    let mut last_indent = 0;
    for (index, line) in text.lines().enumerate() {
        let key = line.trim_start_matches([' ', '-']);
        let (indent, begins_item) = (line.len() - key.len(), line.trim_start().starts_with('-'));
        if key.starts_with("<<:") && !begins_item && indent > 0 && last_indent >= indent {
            return Some(index + 1);
        }
        if !key.is_empty() && !key.starts_with('#') {
            last_indent = indent;
        }
    }
    None
}
