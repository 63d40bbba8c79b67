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

/// Outside text made safe to show: at most 1000 bytes, with control characters replaced by spaces.
pub fn clip(text: &str) -> String {
    const MAX_BYTES: usize = 1000;
    const ELLIPSIS: &str = "...";
    let (kept, tail) = if text.len() > MAX_BYTES {
        (&text[..text.floor_char_boundary(MAX_BYTES - ELLIPSIS.len())], ELLIPSIS)
    } else {
        (text, "")
    };
    kept.replace(char::is_control, " ") + tail
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clipped_text_is_short_and_plain() {
        assert_eq!(clip("a\n\u{1b}[31mb"), "a  [31mb");
        let long = clip(&"é".repeat(100_000));
        assert!(long.len() <= 1000 && long.ends_with("é..."));
    }
}
