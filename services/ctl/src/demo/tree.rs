//! Draws a trace as a tree.

use ullage_sandbox::Span;

/// One line for each span, or `None` until every span's parent has arrived.
pub(super) fn draw(spans: &[Span]) -> Option<Vec<String>> {
    let root = spans.iter().find(|span| span.parent_id.is_none())?;
    let mut lines = Vec::new();
    add(root, spans, "", "", &mut lines);
    (lines.len() == spans.len()).then_some(lines)
}

fn add(span: &Span, spans: &[Span], branch: &str, trunk: &str, lines: &mut Vec<String>) {
    let name = format!("{branch}{}", span.name);
    let milliseconds = span.duration.as_secs_f64() * 1000.0;
    let pod = span.attributes.get("k8s.pod.name").map_or("", String::as_str);
    lines.push(format!("{name:<24} {:<17} {milliseconds:>6.1} ms  {pod}", span.service).trim_end().into());

    let mut children: Vec<_> =
        spans.iter().filter(|child| child.parent_id.as_ref() == Some(&span.span_id)).collect();
    children.sort_by_key(|child| child.start);
    for (index, child) in children.iter().enumerate() {
        let (branch, below) =
            if index + 1 == children.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        add(child, spans, &format!("{trunk}{branch}"), &format!("{trunk}{below}"), lines);
    }
}
