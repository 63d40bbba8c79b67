//! Goes straight to the node that a DaemonSet's pod is for.

use ullage_model::{Cluster, Member, Name, Operator, Unit};

use crate::{Domain, Refusal, UnitPlugin, domain::named};

/// Each such pod has a scheduling spec of its own, so without this plugin every node would be ranked for each.
pub(crate) struct DaemonSet;

impl UnitPlugin for DaemonSet {
    fn locate(&mut self, unit: &Unit, cluster: &Cluster, located: Domain) -> Result<Domain, Refusal> {
        Ok(match unit.members.iter().map(pins).collect::<Option<Vec<_>>>() {
            Some(pins) => located.narrowed_to(&named(pins.into_iter().flatten().flatten(), cluster).into()),
            None => located,
        })
    }
}

/// The node names in each term of a DaemonSet pod's affinity. `None` if the pod may go elsewhere too.
fn pins(member: &Member) -> Option<Vec<&Vec<Name>>> {
    if !member.is_daemon {
        return None;
    }
    let terms = &member.spec().node_affinity.as_ref()?.terms;
    let pins = terms.iter().map(|term| {
        term.fields.iter().find(|field| field.key == "metadata.name" && field.operator == Operator::In)
    });
    pins.map(|pin| Some(&pin?.values)).collect()
}
