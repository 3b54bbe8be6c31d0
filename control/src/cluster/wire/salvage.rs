//! Makes out what it can of an object that cannot be decoded as a whole.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Document;

/// Whatever else is wrong with the object.
pub(in crate::cluster) fn resource_version(object: &RawValue) -> Option<String> {
    #[derive(Deserialize)]
    struct Heading {
        metadata: Version,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Version {
        resource_version: String,
    }
    serde_json::from_str::<Heading>(object.get()).ok().map(|heading| heading.metadata.resource_version)
}

/// The object's JSON without the values that a [`Document`] cannot hold.
pub(in crate::cluster) fn readable_part(object: &RawValue) -> String {
    prune(object, &|json| json.to_owned()).unwrap_or_default()
}

/// `in_place` makes a whole object that holds nothing but the given JSON, where `value` stands.
fn prune(value: &RawValue, in_place: &dyn Fn(&str) -> String) -> Option<String> {
    let fits = |json: &str| serde_json::from_str::<Document>(&in_place(json)).is_ok();
    let json = value.get();
    if fits(json) {
        Some(json.to_owned())
    } else if json.starts_with('[') && fits("[]") {
        let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
        let kept = items.into_iter().filter_map(|item| prune(item, &|json| in_place(&format!("[{json}]"))));
        Some(format!("[{}]", kept.collect::<Vec<_>>().join(","))).filter(|json| fits(json))
    } else if json.starts_with('{') && fits("{}") {
        let entries: BTreeMap<String, &RawValue> = serde_json::from_str(json).ok()?;
        let kept = entries.into_iter().filter_map(|(key, value)| {
            let key = Value::from(key);
            Some(format!("{key}:{}", prune(value, &|json| in_place(&format!("{{{key}:{json}}}")))?))
        });
        Some(format!("{{{}}}", kept.collect::<Vec<_>>().join(",")))
    } else {
        None
    }
}
