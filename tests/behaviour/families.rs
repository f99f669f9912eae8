//! Every family, against transformers or its makers' code.

use forebear::engine::Compute;
use serde_json::json;

use crate::support::{
    Service, assert_gives, copy_fixture, edit_config, edit_tensors, expected, fixtures, items, number, outputs,
};

#[test]
fn every_family_agrees_with_its_own_code_under_every_config() {
    let scratch = tempfile::tempdir().unwrap();
    for (name, _) in fixtures("families") {
        let (fixture, folder) = (format!("families/{name}"), scratch.path().join(&name));
        copy_fixture(&fixture, &folder);
        for case in items(&expected(&fixture)) {
            if case["config"].is_object() {
                std::fs::write(folder.join("config.json"), case["config"].to_string()).unwrap();
            }
            for compute in [Compute::cpu(), Compute::portable()] {
                assert_gives(&folder, compute, case, &format!("{name} with {}", case["config"]));
            }
        }
    }
}

/// The converter permutes queries and keys, adds 1 to Gemma's norms, stacks experts and stores rotary factors.
#[test]
fn a_gguf_of_each_family_gives_what_its_source_does() {
    let converted = fixtures("families").into_iter().filter(|(_, folder)| folder.join("model.gguf").exists());
    let check = |(name, folder): (String, std::path::PathBuf)| {
        assert_gives(&folder.join("model.gguf"), Compute::cpu(), &expected(&format!("families/{name}"))[0], &name)
    };
    assert_eq!(converted.map(check).count(), 17);
}

#[test]
fn a_field_that_is_not_implemented_stops_a_forward_pass_by_name() {
    for (family, key, value, cause) in [
        ("llama3", "rope_scaling", json!({"rope_type": "spiral", "factor": 2.0}), "spiral"),
        ("llama3", "rope_scaling", json!({"rope_type": "linear", "factor": 2.0, "alpha": 9}), "alpha"),
        ("llama3", "partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("llama3", "hidden_act", json!("xielu"), "xielu"),
        ("llama3", "residual_multiplier", json!(0.22), "residual_multiplier"),
        ("gemma3", "use_bidirectional_attention", json!(true), "use_bidirectional_attention"),
        ("qwen2", "layer_types", json!(["full_attention", "linear_attention"]), "linear_attention"),
        ("deepseek", "scoring_func", json!("sigmoid"), "sigmoid"),
        ("chatglm", "apply_residual_connection_post_layernorm", json!(true), "post_layernorm"),
        ("qwen3", "model_type", json!("llama"), "k_norm"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        copy_fixture(&format!("families/{family}"), folder.path());
        edit_config(folder.path(), key, value);
        let error = outputs(folder.path(), Compute::cpu()).unwrap_err();
        assert!(error.code.to_string() == "unsupported_architecture" && error.detail.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn every_job_kind_runs_on_every_family_and_only_its_own_weights_match() {
    let service = Service::start().await;
    let names: Vec<_> =
        fixtures("families").into_iter().map(|(name, _)| name).filter(|name| name != "chatglm").collect();
    for name in &names {
        copy_fixture(&format!("families/{name}"), &service.path(name));
        let request = json!({"source": format!("file:{name}"), "name": name, "reference": true, "depth": "quick"});
        service.run("/models", request).await.result();
        let sweep = service.run("/sweeps", json!({"model": name, "groups": ["cats"], "layers": [1]})).await.result();
        assert!(items(&sweep["cells"]).iter().all(|cell| number(&cell["kl"]) > 0.0), "{name}");
        let spectral =
            service.run("/spectral-reports", json!({"model": name, "analyses": ["spectrum"]})).await.result();
        assert_eq!(spectral["spectrum"]["tokens"], 512);
    }
    for name in &names {
        // Under an architecture that nobody knows, only the names and shapes of the MLPs are left to go by.
        let suspect = format!("unknown-{name}");
        copy_fixture(&format!("families/{name}"), &service.path(&suspect));
        std::fs::write(service.path(&suspect).join("config.json"), r#"{"model_type": "novel"}"#).unwrap();
        let result = service
            .run("/attributions", json!({"suspect": format!("file:{suspect}"), "depth": "quick"}))
            .await
            .result();
        let derived = items(&result["candidates"]).iter().filter(|candidate| candidate["verdict"] == "derived");
        assert_eq!(derived.map(|candidate| &candidate["model"]).collect::<Vec<_>>(), [name]);
    }
    let full =
        service.run("/attributions", json!({"suspect": "file:unknown-qwen2", "against": ["qwen2"]})).await.result();
    assert_eq!(
        (&full["parent"], &full["candidates"][0]["signature_error"]["code"]),
        (&json!("qwen2"), &json!("unsupported_architecture"))
    );
    service
        .run("/discoveries", json!({"model": "file:unknown-qwen2"}))
        .await
        .assert_problem("unsupported_architecture", "novel");
    service.run("/models", json!({"source": "file:unknown-qwen2", "reference": true})).await.result();
    service.stop().await;
}

/// Gemma multiplies by 1 + g. Reading g alone would show only here, where the gains have been moved.
#[tokio::test]
async fn a_gemma_with_its_gains_folded_into_its_matrices_is_still_its_parents() {
    let service = Service::start().await;
    for name in ["parent", "folded"] {
        copy_fixture("families/gemma", &service.path(name));
    }
    edit_tensors(&service.path("folded/model.safetensors"), |tensors| {
        for layer in 0..2 {
            let mut values = |name: &str, change: &mut dyn FnMut(usize, f32) -> f32| {
                let bytes = &mut tensors.get_mut(&format!("model.layers.{layer}.{name}.weight")).unwrap().2;
                for (index, bits) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
                    *bits =
                        half::bf16::from_f32(change(index, half::bf16::from_le_bytes(*bits).to_f32())).to_le_bytes();
                }
            };
            let mut gains = Vec::new();
            values("post_attention_layernorm", &mut |_, gain| {
                gains.push(1.0 + gain);
                0.0
            });
            ["mlp.gate_proj", "mlp.up_proj"]
                .iter()
                .for_each(|name| values(name, &mut |index, x| x * gains[index % 32]));
        }
    });
    let request = json!({"suspect": "file:folded", "against": ["file:parent"], "depth": "quick"});
    let found = &service.run("/attributions", request).await.result()["candidates"][0]["neuron_match"];
    assert!(found["score"] == 1.0 && number(&found["likeness"]) > 0.999, "{found}");
    service.stop().await;
}

#[tokio::test]
async fn a_model_four_times_the_memory_budget_gives_the_same_discovery() {
    let (mut service, mut results) = (Service::start().await, Vec::new());
    let model = service.add("large", &crate::support::Llama::sized(5, 6, 2048));
    assert!(service.path("large/model.safetensors").metadata().unwrap().len() > 4 << 20);
    for _ in 0..2 {
        results.push(
            service.run("/discoveries", json!({"model": model, "groups": ["cats"]})).await.result()["groups"].take(),
        );
        service = service.restart(|settings| settings.memory_budget_mib = Some(1)).await;
    }
    assert_eq!(results[0], results[1]);
    service.stop().await;
}
