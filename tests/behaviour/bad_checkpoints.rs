//! Bad input gets an error that names the cause, never a verdict.

use std::{fs, path::Path};

use serde_json::json;

use crate::support::{Llama, Service, edit_config, edit_tensors};

fn edit_weights(folder: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(folder.join("model.safetensors")).unwrap();
    edit(&mut bytes);
    fs::write(folder.join("model.safetensors"), bytes).unwrap();
}

fn remove(folder: &Path, name: &str) {
    fs::remove_file(folder.join(name)).unwrap();
}

type Damage = fn(&Path);

const DAMAGES: &[(Damage, &str, &str)] = &[
    (|f| remove(f, "config.json"), "missing_file", "config.json"),
    (|f| remove(f, "model.safetensors"), "missing_file", "model.safetensors"),
    (|f| remove(f, "tokenizer.json"), "missing_file", "tokenizer.json"),
    (|f| fs::write(f.join("tokenizer.json"), "{}").unwrap(), "bad_checkpoint", "tokenizer.json"),
    (|f| fs::write(f.join("config.json"), "{").unwrap(), "bad_checkpoint", "not valid JSON"),
    (
        |f| edit_weights(f, |bytes| bytes.truncate(bytes.len() - 10)),
        "bad_checkpoint",
        "truncated in tensor model.norm.weight",
    ),
    (|f| edit_weights(f, |bytes| bytes.truncate(100)), "bad_checkpoint", "truncated"),
    (|f| edit_weights(f, |bytes| bytes[..8].fill(0xff)), "bad_checkpoint", "claims a header"),
    (
        |f| edit_weights(f, |bytes| bytes.last_chunk_mut::<4>().unwrap().fill(0xff)),
        "bad_checkpoint",
        "model.norm.weight holds NaN",
    ),
    (
        |f| edit_weights(f, |bytes| *bytes = b"version https://git-lfs.github.com/spec/v1\n".into()),
        "bad_checkpoint",
        "git lfs pull",
    ),
    (
        |f| {
            edit_config(f, "model_type", "mamba".into());
            edit_tensors(&f.join("model.safetensors"), |all| all.retain(|name, _| !name.contains("mlp")))
        },
        "unsupported_architecture",
        "mamba",
    ),
    (|f| edit_config(f, "model_type", "gpt2".into()), "bad_checkpoint", "no tensor such as"),
    (|f| edit_config(f, "hidden_size", 64.into()), "bad_checkpoint", "config.json calls for"),
    (|f| edit_config(f, "num_hidden_layers", 5.into()), "bad_checkpoint", "layers.4"),
    (|f| edit_config(f, "num_hidden_layers", 3.into()), "bad_checkpoint", "says 3 layers"),
    (|f| edit_config(f, "num_hidden_layers", u64::MAX.into()), "bad_checkpoint", "the limit"),
    (|f| edit_config(f, "num_attention_heads", 0.into()), "bad_checkpoint", "head count of 0"),
    (|f| edit_config(f, "quantization_config", json!({"quant_method": "hqq"})), "unsupported_format", "hqq"),
    (|f| fs::rename(f.join("model.safetensors"), f.join("flax_model.msgpack")).unwrap(), "unsupported_format", "Flax"),
    (|f| Llama::new(2).write_shards(f, 2), "bad_checkpoint", "two sets of weights"),
    (
        |f| {
            Llama::new(2).write_shards(f, 2);
            ["model.safetensors", "model-00002-of-00002.safetensors"].iter().for_each(|name| remove(f, name));
        },
        "missing_file",
        "model-00002-of-00002.safetensors",
    ),
    (
        |f| {
            fs::rename(f.join("model.safetensors"), f.join("other.safetensors")).unwrap();
            fs::write(
                f.join("model.safetensors.index.json"),
                r#"{"weight_map": {"a": "../parent/model.safetensors"}}"#,
            )
            .unwrap();
        },
        "bad_checkpoint",
        "not a file of weights beside it",
    ),
];

#[tokio::test]
async fn a_damaged_suspect_fails_with_its_cause() {
    let service = Service::start().await;
    service.register("parent", &Llama::new(1)).await;
    for (index, (damage, code, cause)) in DAMAGES.iter().enumerate() {
        let suspect = service.add(&index.to_string(), &Llama::new(1));
        damage(&service.path(&index.to_string()));
        service.run("/attributions", json!({"suspect": suspect})).await.assert_problem(code, cause);
    }
    service.stop().await;
}

#[tokio::test]
async fn nothing_outside_the_roots_is_read_or_revealed() {
    let service = Service::start().await;
    service.register("parent", &Llama::new(1)).await;
    let outside = service.folder.path().join("outside");
    Llama::new(1).write(&outside);
    std::os::unix::fs::symlink(&outside, service.path("door")).unwrap();
    service.add("leaky", &Llama::new(1));
    remove(&service.path("leaky"), "model.safetensors");
    std::os::unix::fs::symlink(outside.join("model.safetensors"), service.path("leaky/model.safetensors")).unwrap();
    for path in [outside.to_str().unwrap(), "../outside", "../absent", "/absent", "door", "leaky"] {
        service
            .run("/attributions", json!({"suspect": format!("file:{path}")}))
            .await
            .assert_problem("path_not_allowed", "outside the model roots");
    }
    service.run("/attributions", json!({"suspect": "file:absent"})).await.assert_problem("model_not_found", "absent");
    service.stop().await;
}

#[tokio::test]
async fn a_request_that_cannot_work_is_refused_before_it_becomes_a_job() {
    let service = Service::start().await;
    let suspect = service.add("suspect", &Llama::new(1));
    for (request, code, cause) in [
        (json!({"suspect": suspect}), "empty_library", "reference"),
        (json!({"suspect": suspect, "against": []}), "empty_library", "reference"),
        (json!({"suspect": suspect, "against": ["typo"]}), "model_not_found", "typo"),
        (json!({"suspect": suspect, "agains": [suspect]}), "invalid_request", "agains"),
        (json!({"suspect": suspect, "depth": "deep"}), "invalid_request", "depth"),
        (json!({"suspect": suspect, "against": [suspect], "probe_set": "a\u{0}"}), "not_found", "probe set"),
        (json!({"suspect": suspect, "label": "a\u{0}"}), "invalid_request", "label"),
        (json!({"suspect": "hf:gpt2"}), "invalid_request", "hf:OWNER/NAME"),
        (json!({}), "invalid_request", "suspect"),
        (json!([]), "invalid_request", "JSON object"),
    ] {
        service.run("/attributions", request).await.assert_problem(code, cause);
    }
    service
        .run("/attributions?depth=quick", json!({"suspect": suspect}))
        .await
        .assert_problem("invalid_request", "query string");
    assert_eq!(service.get("/jobs").await.json["items"], json!([]));
    service.stop().await;
}
