//! Puts queues in the order of their tree, and draws its lines.

use std::collections::{HashMap, HashSet};

use super::status::Queue;

/// Queues that are deeper are indented no further. They are too deep to be valid.
const MAX_INDENT: usize = 8;

/// Where a queue is in the drawing.
pub(super) struct Branch {
    /// Zero at the top.
    pub(super) depth: usize,
    /// What goes before the queue's name.
    pub(super) twig: String,
    /// What goes in the name's place on the queue's further rows.
    pub(super) trunk: String,
}

/// `top` and the queues below it, or else all queues. Each comes once, even in a cycle or without its parent.
pub(super) fn walk<'a>(all: &'a [Queue], top: Option<&'a Queue>) -> Vec<(&'a Queue, Branch)> {
    let names = HashSet::<&String>::from_iter(all.iter().map(|queue| &queue.name));
    let mut children = HashMap::<&String, Vec<&Queue>>::new();
    let mut tops = Vec::new();
    for queue in all {
        match queue.parent.as_ref().filter(|parent| names.contains(parent)) {
            Some(parent) => children.entry(parent).or_default().push(queue),
            None => tops.push(queue),
        }
    }
    // A cycle is below no top.
    tops.extend(all);
    if let Some(top) = top {
        tops = vec![top];
    }

    let mut seen = HashSet::new();
    let mut walked = Vec::new();
    for top in tops {
        if !seen.insert(&top.name) {
            continue;
        }
        let mut stack = vec![(top, 0, String::new(), String::new())];
        while let Some((queue, depth, twig, indent)) = stack.pop() {
            let mut below = children.remove(&queue.name).unwrap_or_default();
            below.retain(|child| seen.insert(&child.name));
            for (index, child) in below.iter().rev().enumerate() {
                let (twig, trunk) = if index == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
                let trunk = if depth < MAX_INDENT { trunk } else { "" };
                stack.push((child, depth + 1, format!("{indent}{twig}"), format!("{indent}{trunk}")));
            }
            let trunk = if below.is_empty() { indent } else { indent + "│" };
            walked.push((queue, Branch { depth, twig, trunk }));
        }
    }
    walked
}
