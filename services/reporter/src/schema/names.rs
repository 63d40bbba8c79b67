//! Kubernetes' rules for names, as [`Validator`](super::Validator)s.

/// Validates a label's key, or a resource's name.
pub(crate) fn qualified(text: &str) -> Result<(), String> {
    let is_valid = match text.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_name(name),
        None => is_name(text),
    };
    ensure(is_valid, "is not a name such as example.com/my-name, with up to 63 characters after the slash")
}

pub(crate) fn label_value(text: &str) -> Result<(), String> {
    let rule = "is not a label value: up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";
    ensure(text.is_empty() || is_name(text), rule)
}

pub(crate) fn one_of(text: &str, known: &[&str]) -> Result<(), String> {
    if known.contains(&text) { Ok(()) } else { Err(format!("is not one of {}", known.join(", "))) }
}

/// Validates the name of a plugin or of a source that pushes.
pub(crate) fn plugin(text: &str) -> Result<(), String> {
    ensure((1..=253).contains(&text.len()), "must be 1 to 253 characters long")?;
    let is_visible = text.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ');
    ensure(is_visible, "must have only visible ASCII characters")
}

fn ensure(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

fn is_name(text: &str) -> bool {
    text.len() <= 63 && is_word(text, |c| c.is_ascii_alphanumeric(), "-_.")
}

fn is_subdomain(text: &str) -> bool {
    let is_label = |label| is_word(label, |c| c.is_ascii_lowercase() || c.is_ascii_digit(), "-");
    text.len() <= 253 && text.split('.').all(is_label)
}

fn is_word(text: &str, is_letter: fn(char) -> bool, inside: &str) -> bool {
    text.starts_with(is_letter)
        && text.ends_with(is_letter)
        && text.chars().all(|c| is_letter(c) || inside.contains(c))
}
