//! A plugin's report, checked field by field, and how reports combine.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use ullage_k8s::cnr::{Offer, Property, QuantityText};
use ullage_mesh::clip;
use ullage_model::{QuantityError, resources::is_reclaimed};
use ullage_proto::plugin::{FieldType, ReportContent, ReportField};

const MAX_NAME_BYTES: usize = 317;
const MAX_ERRORS: usize = 16;

type Amounts = BTreeMap<String, QuantityText>;

/// Fields of a CustomNodeResource, each fit to be written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fields {
    pub(crate) properties: Vec<Property>,
    pub(crate) allocatable: Amounts,
    pub(crate) capacity: Amounts,
}

impl Fields {
    /// The fields that pass, and why each of the others did not.
    pub(crate) fn parse(contents: &[ReportContent]) -> (Self, Vec<String>) {
        let cnr = ReportContent::for_cnr(Vec::new()).group_version_kind;
        let (mut fields, mut errors) = (Self::default(), Vec::new());
        for content in contents {
            if content.group_version_kind != cnr {
                let kind = content.group_version_kind.clone().unwrap_or_default();
                errors.push(clip(&format!(
                    "{}/{} {}: no reporter for this kind",
                    kind.group, kind.version, kind.kind
                )));
                continue;
            }
            for field in &content.field {
                match parse_field(field) {
                    Ok(parsed) => fields.absorb(parsed),
                    Err(why) => {
                        errors.push(clip(&format!("{:?}.{}: {why}", field.field_type(), field.field_name)))
                    }
                }
            }
        }
        errors.truncate(MAX_ERRORS);
        (fields, errors)
    }

    /// Adds `later`. Properties add up; for an amount that both give, the earlier stands.
    pub(crate) fn absorb(&mut self, later: Self) {
        self.properties.extend(later.properties);
        for (ours, theirs) in
            [(&mut self.allocatable, later.allocatable), (&mut self.capacity, later.capacity)]
        {
            for (resource, amount) in theirs {
                ours.entry(resource).or_insert(amount);
            }
        }
    }

    /// Drops reclaimed resources, and says whether there were any.
    pub(crate) fn drop_reclaimed(&mut self) -> bool {
        let drop_from =
            |amounts: &mut Amounts| amounts.extract_if(.., |resource, _| is_reclaimed(resource)).count();
        drop_from(&mut self.allocatable) + drop_from(&mut self.capacity) > 0
    }

    /// `None` where there is nothing, because the API server refuses an emptied map.
    pub(crate) fn offer(&self) -> Option<Offer> {
        let some = |amounts: &Amounts| (!amounts.is_empty()).then(|| amounts.clone());
        let offer = Offer { allocatable: some(&self.allocatable), capacity: some(&self.capacity) };
        (offer != Offer::default()).then_some(offer)
    }

    pub(crate) fn names(&self) -> Vec<String> {
        let present = [
            ("Spec.NodeResourceProperties", !self.properties.is_empty()),
            ("Status.Resources", self.offer().is_some()),
        ];
        present.into_iter().filter(|(_, is_present)| *is_present).map(|(name, _)| name.into()).collect()
    }
}

fn parse_field(field: &ReportField) -> Result<Fields, String> {
    match (FieldType::try_from(field.field_type), field.field_name.as_str()) {
        (Ok(FieldType::Spec), "NodeResourceProperties") => {
            let properties: Vec<Property> = json(&field.value)?;
            properties.iter().try_for_each(check_property)?;
            Ok(Fields { properties, ..Fields::default() })
        }
        (Ok(FieldType::Status), "Resources") => {
            let Offer { allocatable, capacity } = json(&field.value)?;
            let (allocatable, capacity) = (allocatable.unwrap_or_default(), capacity.unwrap_or_default());
            for (resource, amount) in allocatable.iter().chain(&capacity) {
                check_name(resource)?;
                amount.amount_of(resource).map_err(|error| format!("{resource}: {:?} {error}", amount.0))?;
            }
            Ok(Fields { allocatable, capacity, ..Fields::default() })
        }
        _ => {
            Err("the fields that can be reported are Spec.NodeResourceProperties and Status.Resources".into())
        }
    }
}

/// `null` is the empty value, as in Go.
fn json<T: DeserializeOwned + Default>(bytes: &[u8]) -> Result<T, String> {
    serde_json::from_slice(bytes).map(Option::unwrap_or_default).map_err(|error| format!("bad JSON: {error}"))
}

fn check_property(property: &Property) -> Result<(), String> {
    let name = &property.property_name;
    check_name(name)?;
    match property.property_quantity.as_ref().map(|quantity| (quantity, quantity.amount_of(""))) {
        // A property is a fact and not a resource, and -1 is a common way to say "none".
        None | Some((_, Ok(_) | Err(QuantityError::Negative))) => Ok(()),
        Some((quantity, Err(error))) => Err(format!("{name}: {:?} {error}", quantity.0)),
    }
}

fn check_name(name: &str) -> Result<(), String> {
    let is_valid =
        (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_graphic());
    is_valid
        .then_some(())
        .ok_or_else(|| format!("{name:?} is not a name of 1 to {MAX_NAME_BYTES} visible ASCII characters"))
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    fn field(field_type: FieldType, name: &str, value: &str) -> ReportField {
        ReportField { field_type: field_type.into(), field_name: name.into(), value: value.into() }
    }

    pub(crate) fn resources(json: &str) -> ReportField {
        field(FieldType::Status, "Resources", json)
    }

    fn properties(json: &str) -> ReportField {
        field(FieldType::Spec, "NodeResourceProperties", json)
    }

    #[test]
    fn a_bad_field_is_refused_with_its_cause_and_the_rest_stands() {
        let good = resources(r#"{"allocatable": {"a/b": 2, "c": "1Gi"}, "unknown": 1}"#);
        for (bad, want) in [
            (resources(""), "Status.Resources: bad JSON: EOF"),
            (resources(r#"{"capacity": {"x": NaN}}"#), "bad JSON"),
            (resources(r#"{"capacity": {"x": "NaN"}}"#), "x: \"NaN\" is not a quantity"),
            (resources(r#"{"capacity": {"x": -1}}"#), "x: \"-1\" is negative"),
            (resources(r#"{"capacity": {"x": "1e999"}}"#), "is too large"),
            (resources(r#"{"capacity": {"a b": 1}}"#), "\"a b\" is not a name"),
            (resources(&format!(r#"{{"capacity": {{"x": {}"#, "[".repeat(100_000))), "recursion limit"),
            (properties(r#"[{"propertyName": ""}]"#), "\"\" is not a name"),
            (
                properties(r#"[{"propertyName": "p", "propertyQuantity": "fast"}]"#),
                "p: \"fast\" is not a quantity",
            ),
            (
                field(FieldType::Metadata, "Name", "\"other\""),
                "Metadata.Name: the fields that can be reported",
            ),
            (ReportField { field_type: 9, ..properties("[]") }, "the fields that can be reported"),
        ] {
            let (fields, errors) = Fields::parse(&[ReportContent::for_cnr(vec![bad, good.clone()])]);
            assert!(matches!(&errors[..], [error] if error.contains(want)), "{errors:?}");
            assert_eq!((fields.allocatable["a/b"].0.as_str(), fields.capacity.len()), ("2", 0));
        }
    }

    #[test]
    fn an_unknown_kind_blocks_no_other() {
        let known = ReportContent::for_cnr(vec![
            properties(r#"[{"propertyName": "nbw", "propertyQuantity": -1}]"#),
            resources("null"),
        ]);
        let (fields, errors) = Fields::parse(&[ReportContent::default(), known]);
        assert!(matches!(&errors[..], [error] if error.ends_with("no reporter for this kind")), "{errors:?}");
        assert_eq!((fields.names(), fields.offer()), (vec!["Spec.NodeResourceProperties".into()], None));
    }
}
