//! A suspect's lineage as a CycloneDX 1.6 ML-BOM.

use serde_json::{Value, json};

use crate::{
    analysis::attribution::Attribution,
    checkpoint::Card,
    domain::{Digest, ModelName},
};

fn hashes(digest: Digest) -> Value {
    json!([{"alg": "SHA-256", "content": digest.hex()}])
}

fn properties<const N: usize>(named: [(&str, Option<String>); N]) -> Value {
    let present = named
        .into_iter()
        .filter_map(|(name, value)| Some(json!({"name": format!("forebear:{name}"), "value": value?})));
    present.collect()
}

fn model(id: &str, name: &ModelName, digest: Option<Digest>, card: &Card) -> Value {
    let mut model = json!({"type": "machine-learning-model", "bom-ref": id, "name": name});
    if let Some(digest) = digest {
        model["hashes"] = hashes(digest);
    }
    if let Some(license) = &card.license {
        model["licenses"] = json!([{"license": {"name": license, "acknowledgement": "declared"}}]);
    }
    model
}

/// The suspect is the subject, its files are its components, and its parents are its ancestors.
pub fn bill_of_materials(result: &Attribution) -> Value {
    let parents =
        result.parents.iter().filter(|parent| parent.share > 0.0).enumerate().filter_map(|(index, parent)| {
            let candidate = result.candidates.iter().find(|candidate| candidate.model == parent.model)?;
            let mut ancestor = model(
                &format!("parent-{index}"),
                &parent.model,
                candidate.imported_from.or(candidate.digest),
                &candidate.card,
            );
            ancestor["properties"] = properties([
                ("share", Some(format!("{:.3}", parent.share))),
                ("verdict", Some(candidate.verdict.to_string())),
                ("source", candidate.source.as_ref().map(ToString::to_string)),
            ]);
            Some(ancestor)
        });
    let suspect = &result.suspect;
    let files = suspect.files.files().iter().filter(|file| Some(file.sha256) != suspect.files.base());
    let mut subject = model("suspect", &suspect.model, Some(suspect.digest), &suspect.card);
    subject["components"] =
        files.map(|file| json!({"type": "file", "name": file.name, "hashes": hashes(file.sha256)})).collect();
    subject["pedigree"] = json!({"ancestors": parents.collect::<Value>(), "notes": result.limits.join(" ")});
    subject["properties"] = properties([
        ("verdict", Some(result.verdict.to_string())),
        ("relation", result.relation.map(|relation| relation.to_string())),
        ("false_match_rate", result.false_match_rate.map(|rate| format!("{rate:.1e}"))),
    ]);
    let tool = json!({"type": "application", "name": "forebear", "version": env!("CARGO_PKG_VERSION")});
    json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid::Uuid::new_v4().urn().to_string(),
        "version": 1,
        "metadata": {"timestamp": chrono::Utc::now(), "tools": {"components": [tool]}, "component": subject},
    })
}
