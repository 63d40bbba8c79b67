//! The CRD of Ullage's own Queue, and CRDs for clusters that have none of the other projects installed.

use serde_json::{Value, json};

use super::QueueFormat;
use crate::crd::{add_status, definition, open};

pub(crate) fn crd(format: QueueFormat) -> Value {
    let (description, spec, mut columns) = match format {
        QueueFormat::Ullage => (
            "A team's part of the cluster. Pods and PodGroups name it with the label ullage.dev/queue.",
            own_spec(),
            vec![
                ("Parent", "string", ".spec.parent"),
                ("Ready", "string", ".status.conditions[?(@.type==\"Ready\")].status"),
                ("Running", "integer", ".status.runningPods"),
                ("Waiting", "integer", ".status.waitingPods"),
                ("Used", "string", ".status.used"),
                ("Limit", "string", ".spec.limit"),
            ],
        ),
        QueueFormat::Volcano => (
            "A part of the cluster, which PodGroups name in spec.queue.",
            json!({"parent": {"type": "string"}, "weight": {"type": "integer"}}),
            vec![
                ("Parent", "string", ".spec.parent"),
                ("State", "string", ".status.state"),
                ("Allocated", "string", ".status.allocated"),
            ],
        ),
        QueueFormat::Kai => (
            "A part of the cluster, which pods name with the label kai.scheduler/queue.",
            json!({"parentQueue": {"type": "string"}, "priority": {"type": "integer"}}),
            vec![
                ("Priority", "integer", ".spec.priority"),
                ("Parent", "string", ".spec.parentQueue"),
                ("Children", "string", ".status.childQueues"),
                ("Allocated", "string", ".status.allocated"),
            ],
        ),
        QueueFormat::Koordinator | QueueFormat::SchedulerPlugins => (
            "The resources that some pods are guaranteed, and the most that they may use.",
            json!({"min": amounts("Lent while idle."), "max": amounts("The limit.")}),
            vec![("Used", "string", ".status.used"), ("Max", "string", ".spec.max")],
        ),
    };
    columns.push(("Age", "date", ".metadata.creationTimestamp"));
    let status = if format == QueueFormat::Ullage { own_status() } else { json!({}) };
    let properties = json!({"spec": open(spec), "status": open(status)});
    let schema = json!({"description": description, "type": "object", "properties": properties});
    let scope = if format.is_namespaced() { "Namespaced" } else { "Cluster" };
    let mut crd = definition(format.resource(), scope, &schema);
    add_status(&mut crd, &columns, format.has_status_subresource());
    if format == QueueFormat::Ullage {
        // Two other kinds have the same plural.
        crd["spec"]["names"]["shortNames"] = json!(["uq"]);
    }
    crd
}

fn typed(kind: &str, description: &str) -> Value {
    json!({"type": kind, "description": description})
}

/// An amount has no type, so that `cpu: 0.5` is accepted as it is on a pod.
fn amounts(description: &str) -> Value {
    let any = json!({"x-kubernetes-preserve-unknown-fields": true});
    json!({"type": "object", "description": description, "additionalProperties": any})
}

fn list(items: Value, description: &str) -> Value {
    json!({"type": "array", "description": description, "items": items})
}

fn own_spec() -> Value {
    let with_amounts = |mut fields: Value| {
        fields["guaranteed"] = amounts("Lent while idle, and taken back by preemption.");
        fields["reserved"] = amounts("Never lent.");
        fields["limit"] = amounts("The most that may be used. A resource that is not listed has no limit.");
        fields
    };
    let text = json!({"type": "string"});
    let pool = with_amounts(json!({
        "name": typed("string", "The pool's name in this queue."),
        "nodeSelector": {"type": "object", "description": "Labels that its nodes have.", "additionalProperties": text},
    }));
    with_amounts(json!({
        "parent": typed("string", "The queue above this one. Only a queue with no children takes pods."),
        "weight": typed("number", "The queue's weight for what its siblings' guarantees leave over. 1 by default."),
        "namespaces": list(text, "The only namespaces that may use the queue. Their pods are in it if they name none."),
        "minRuntime": typed("string", "How long a pod runs before another queue may preempt it, such as 10m."),
        "movable": typed("boolean", "Its pods may be evicted so that their replacements run elsewhere."),
        "pools": list(open(pool), "Amounts on some nodes only, such as those with one model of GPU."),
    }))
}

fn own_status() -> Value {
    json!({
        "used": amounts("What its pods and those of the queues below it use, or have reserved."),
        "waiting": amounts("What its pending pods request."),
        "share": amounts("What it is entitled to now."),
        "runningPods": typed("integer", "How many pods are bound, and not terminating."),
        "waitingPods": typed("integer", "How many pods are pending."),
        "conditions": list(open(json!({})), "Ready says whether it takes pods, and Warning what else is amiss."),
    })
}
