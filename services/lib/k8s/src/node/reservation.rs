//! The resources that Koordinator's annotation keeps from a node's pods.

use std::collections::BTreeMap;

use serde::Deserialize;
use ullage_model::{
    Name, Resources, id_list,
    resources::{CPU, is_reclaimed},
};

use crate::cnr::QuantityText;

pub(super) const ANNOTATION: &str = "node.koordinator.sh/reservation";

#[derive(Deserialize)]
struct Reservation {
    resources: Option<BTreeMap<Name, QuantityText>>,
    #[serde(rename = "reservedCPUs")]
    reserved_cpus: Option<String>,
    #[serde(rename = "applyPolicy")]
    apply_policy: Option<String>,
}

/// As in Koordinator, one invalid part voids the whole annotation.
pub(super) fn parse(text: &str) -> Result<Resources, String> {
    if text.is_empty() {
        return Ok(Resources::default());
    }
    let reservation: Reservation = serde_json::from_str(text).map_err(|error| error.to_string())?;
    if !matches!(reservation.apply_policy.as_deref(), None | Some("" | "Default")) {
        return Ok(Resources::default());
    }
    let mut amounts = BTreeMap::new();
    for (name, quantity) in reservation.resources.into_iter().flatten() {
        let amount = quantity.amount_of(&name).map_err(|error| format!("resources.{name}: {error}"))?;
        // Whoever reports reclaimed resources has allowed for the reservation already.
        if !is_reclaimed(&name) {
            amounts.insert(name, amount);
        }
    }
    let cpus = id_list(&reservation.reserved_cpus.unwrap_or_default())
        .ok_or("reservedCPUs is not a list such as 0-1,4")?;
    if !cpus.is_empty() {
        amounts.insert(CPU.into(), cpus.len() as i64 * 1000);
    }
    Ok(amounts.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Node;

    #[test]
    fn a_reservation_is_kept_from_pods_and_leaves_the_nodes_allocatable_alone() {
        const BATCH: &str = ullage_model::resources::BATCH_CPU;
        let amounts = |cpu, memory| Resources::from([(CPU, cpu), ("memory", memory), (BATCH, 9)]);
        for (text, cpu, memory) in [
            (r#"{"resources": {"cpu": "6", "memory": 4, "x/gpu": 1}}"#, 2000, 26),
            (r#"{"resources": {"cpu": "6"}, "reservedCPUs": "0-2,2,8", "applyPolicy": "Default"}"#, 4000, 30),
            (r#"{"resources": {"cpu": "9", "kubernetes.io/batch-cpu": 5}}"#, 0, 30),
            (r#"{"reservedCPUs": "0-2", "applyPolicy": "ReservedCPUsOnly"}"#, 8000, 30),
            (r#"{"resources": {"cpu": "6", "memory": "lots"}}"#, 8000, 30),
            (r#"{"resources": {"memory": 4}, "reservedCPUs": "0-4294967295"}"#, 8000, 30),
            ("{", 8000, 30),
        ] {
            let node: Node = crate::decode(&json!({
                "metadata": {"annotations": {ANNOTATION: text}},
                "status": {"allocatable": {"cpu": "8", "memory": "30", BATCH: "9"}},
            }))
            .unwrap();
            assert_eq!(node.model.allocatable, amounts(8000, 30));
            assert_eq!(node.for_scheduling().allocatable, amounts(cpu, memory), "{text}");
        }
    }
}
