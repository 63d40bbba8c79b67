//! Text for logs and statuses.

use std::error::Error;

/// An error and its causes on one line, without the repeats that some libraries put in their chains.
pub fn causes(error: &(dyn Error + 'static)) -> String {
    let mut line = String::new();
    for error in std::iter::successors(Some(error), |&error| error.source()) {
        let text = match error.downcast_ref::<tonic::Status>() {
            Some(status) => format!("{:?}: {}", status.code(), status.message()),
            None => error.to_string(),
        };
        if !line.contains(&text) {
            line.push_str(if line.is_empty() { "" } else { ": " });
            line.push_str(&text);
        }
    }
    line
}

/// Outside text made safe to show: at most 1000 bytes, with spaces for control characters and for those that reorder text.
pub fn clip(text: &str) -> String {
    const MAX_BYTES: usize = 1000;
    const ELLIPSIS: &str = "...";
    let (kept, tail) = if text.len() > MAX_BYTES {
        (&text[..text.floor_char_boundary(MAX_BYTES - ELLIPSIS.len())], ELLIPSIS)
    } else {
        (text, "")
    };
    let reorders = |it| matches!(it, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    kept.replace(|it: char| it.is_control() || reorders(it), " ") + tail
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clipped_text_is_short_and_plain() {
        assert_eq!(clip("a\n\u{1b}[31mb"), "a  [31mb");
        assert_eq!(clip("a\u{202e}b\u{2066}"), "a b ");
        let long = clip(&"é".repeat(100_000));
        assert!(long.len() <= 1000 && long.ends_with("é..."));
    }
}
