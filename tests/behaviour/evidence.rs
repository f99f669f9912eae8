//! What others can check: attestations, the ML-BOM, and fingerprints as files.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use forebear::domain::Digest;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::support::{Answer, Llama, Service, attribute, fixture, forebear, items, number};

#[tokio::test]
async fn an_attestation_verifies_offline_and_a_changed_one_does_not() {
    let (service, other) = (Service::start().await, Service::start().await);
    service.register("parent", &Llama::new(1)).await;
    let job = service.run("/attributions", json!({"suspect": service.add("suspect", &Llama::new(1).noisy(0.1))})).await;
    let envelope = service.get(&format!("/jobs/{}/attestation", job.id())).await.json;
    let payload = String::from_utf8(BASE64_STANDARD.decode(envelope["payload"].as_str().unwrap()).unwrap()).unwrap();
    let statement: Value = serde_json::from_str(&payload).unwrap();
    let weights = Digest::of(fs::read(service.path("suspect/model.safetensors")).unwrap()).hex();
    assert!(
        items(&statement["subject"]).contains(&json!({"name": "model.safetensors", "digest": {"sha256": weights}}))
    );
    assert_eq!(statement["predicate"]["result"], job.result());

    let (folder, mut changed) = (tempfile::tempdir().unwrap(), envelope.clone());
    changed["payload"] = BASE64_STANDARD.encode(payload.replacen("\"derived\"", "\"no_match\"", 1)).into();
    for (name, bytes) in [
        ("true.json", format!("\u{feff}{envelope:#}").into_bytes()),
        ("changed.json", changed.to_string().into_bytes()),
        (
            "key.pem",
            String::from_utf8(service.get("/signing-key").await.bytes).unwrap().replace('\n', "\r\n").into_bytes(),
        ),
        ("other.pem", other.get("/signing-key").await.bytes),
    ] {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    service.get(&format!("/jobs/{}/attestation", uuid::Uuid::nil())).await.assert_problem("not_found", "job");
    service.stop().await;
    other.stop().await;
    for (arguments, code, said) in [
        ("true.json --public-key key.pem", 0, "verdict   derived"),
        ("changed.json --public-key key.pem", 1, "does not hold"),
        ("true.json --public-key other.pem", 1, "does not hold"),
        ("true.json --public-key true.json", 1, "not an Ed25519 key"),
        ("key.pem --public-key key.pem", 1, "not a DSSE envelope"),
    ] {
        let output = forebear(folder.path(), &format!("verify {arguments}")).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.code() == Some(code) && text.contains(said), "{arguments}: {text}");
    }
}

#[tokio::test]
async fn the_bill_of_materials_gives_a_merges_parents_as_ancestors() {
    let (service, base) = (Service::start().await, Llama::new(1));
    let digest = service.register("base", &base).await["digest"].take();
    service.register("tuned", &base.clone().noisy(0.1)).await;
    let suspect = service.add("merge", &base.clone().merged(&base.noisy(0.1), 0.25));
    let job = service.run("/attributions", json!({"suspect": suspect, "depth": "quick"})).await;
    let bill = service.get(&format!("/jobs/{}/artifacts/lineage.cdx.json", job.id())).await;
    let ancestors = items(&bill.json["metadata"]["component"]["pedigree"]["ancestors"]);
    let shares: Value =
        ancestors.iter().map(|ancestor| json!([ancestor["name"], ancestor["properties"][0]["value"]])).collect();
    assert_eq!(shares, json!([["base", "0.750"], ["tuned", "0.250"]]));
    assert_eq!(format!("sha256:{}", ancestors[0]["hashes"][0]["content"].as_str().unwrap()), digest);
    assert_eq!(bill.headers["content-type"], "application/vnd.cyclonedx+json");
    service.stop().await;
}

async fn import(service: &Service, name: &str, file: &[u8]) -> Answer {
    Answer::of(service.post(&format!("/fingerprints?name={name}")).body(file.to_vec())).await
}

#[tokio::test]
async fn an_exported_fingerprint_stands_in_for_its_model_on_another_installation() {
    let (theirs, ours, parent) = (Service::start().await, Service::start().await, Llama::new(1));
    let source = theirs.add("parent", &parent);
    fs::write(theirs.path("parent/README.md"), "---\nlicense: apache-2.0\n---\n").unwrap();
    let original = theirs.run("/models", json!({"source": source, "name": "parent", "reference": true})).await.result();
    let file = theirs.get("/models/parent/fingerprint").await.bytes;
    theirs.stop().await;

    ours.register("stranger", &Llama::new(2)).await;
    let imported = import(&ours, "lent", &file).await;
    assert!(imported.status == 201 && imported.json["digest"] != original["digest"], "{}", imported.json);
    let result = attribute(&ours, &parent.clone().rounded(0.02), json!({})).await;
    let first = &result["candidates"][0];
    assert_eq!(
        (&result["parents"][0], &result["relation"]),
        (&json!({"model": "lent", "share": 1.0, "license": "apache-2.0"}), &json!("quantized"))
    );
    assert!(first["imported_from"] == original["digest"] && number(&first["signature"]["vote_share"]) > 0.9);
    assert!(result["limits"].to_string().contains("was imported"));
    let cleared = attribute(&ours, &Llama::new(3), json!({"against": ["lent"]})).await;
    assert_eq!((&cleared["verdict"], &cleared["candidates"][0]["skipped_looks"]), (&json!("no_match"), &json!([])));
    ours.run("/discoveries", json!({"model": "lent"})).await.assert_problem("model_not_found", "fingerprint");

    let blobs = ours.blobs();
    import(&ours, "stranger", &ours.get("/models/stranger/fingerprint").await.bytes)
        .await
        .assert_problem("name_taken", "stranger");
    let header_end = 8 + SafeTensors::read_metadata(&file).unwrap().0;
    let rewritten = |from: &str, to: &str| {
        [
            &file[..8],
            String::from_utf8_lossy(&file[8..header_end]).replacen(from, to, 1).as_bytes(),
            &file[header_end..],
        ]
        .concat()
    };
    for (damaged, code, cause) in [
        (file[..file.len() / 2].to_vec(), "bad_upload", "not a whole"),
        (fs::read(fixture("llama/model.safetensors")).unwrap(), "bad_upload", "not a whole"),
        ([&file[..file.len() - 2], &[0xff; 2]].concat(), "bad_upload", "not finite"),
        (rewritten(r#"\"width\":32"#, r#"\"width\":64"#), "bad_upload", "wrong shape"),
        (rewritten(r#"\"layers\":4"#, r#"\"layers\":9"#), "bad_upload", "not a whole"),
        (rewritten("live/0.input", "live/0.other"), "bad_upload", "live responses"),
        (rewritten(r#"\"version\":2"#, r#"\"version\":9"#), "unsupported_format", "upgrade"),
    ] {
        import(&ours, "damaged", &damaged).await.assert_problem(code, cause);
    }
    assert_eq!((ours.delete("/models/lent").await.status, ours.blobs()), (204, blobs - 1));
    ours.stop().await;
}

#[tokio::test]
async fn a_fingerprint_of_version_1_still_finds_its_model() {
    let service = Service::start().await;
    assert_eq!(
        import(&service, "old", &fs::read(fixture("stored/llama-fingerprint-1.safetensors")).unwrap()).await.status,
        201
    );
    let found = service.run("/attributions", json!({"suspect": "file:llama"})).await.result();
    assert_eq!((&found["parent"], &found["relation"]), (&json!("old"), &json!("identical")));
    let cleared = attribute(&service, &Llama::new(3), json!({})).await;
    assert!(
        cleared["verdict"] == "no_match" && cleared["candidates"][0]["skipped_looks"].to_string().contains("version 1")
    );
    service.stop().await;
}
