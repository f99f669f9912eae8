//! Every packing and every form of tokenizer, against the tools that wrote them.

use std::fs;

use forebear::engine::Compute;
use serde_json::{Value, json};

use crate::support::{
    Answer, Service, assert_gives, copy_fixture, edit_config, edit_json, edit_tensors, expected, fixture, fixtures,
    number, open, outputs, tar,
};

#[test]
fn every_format_gives_what_its_own_tools_read_from_it() {
    for (name, folder) in fixtures("formats") {
        assert_gives(&folder, Compute::cpu(), &expected(&format!("formats/{name}"))[0], &name);
    }
}

#[test]
fn every_form_of_tokenizer_gives_its_own_librarys_ids() {
    let answers = expected("tokenizers");
    for (name, source) in fixtures("tokenizers") {
        let folder = tempfile::tempdir().unwrap();
        copy_fixture("formats/plain", folder.path());
        fs::remove_file(folder.path().join("tokenizer.model")).unwrap();
        for file in crate::support::files_under(&source) {
            fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
        }
        let in_gguf = (name == "sentencepiece").then(|| fixture("formats/gguf_q8_0"));
        for path in [folder.path()].into_iter().chain(in_gguf.as_deref()) {
            let checkpoint = open(path).unwrap();
            for (text, ids) in answers[&name].as_object().unwrap() {
                assert_eq!(json!(checkpoint.tokenizer().unwrap().prompt(text).unwrap()), *ids, "{name}: {text:?}");
            }
            assert!(checkpoint.vocabulary().unwrap().id("the").is_some(), "{name}");
        }
    }
}

#[tokio::test]
async fn every_format_is_attributed_to_its_source_in_place_and_uploaded() {
    let service = Service::start().await;
    for (name, _) in fixtures("formats") {
        copy_fixture(&format!("formats/{name}"), &service.path(&name));
    }
    copy_fixture("families/mistral", &service.path("stranger"));
    // An uploaded adapter has no folder beside it, so it finds its base by a registered name.
    for (source, name) in [("file:plain", "../plain"), ("file:stranger", "stranger")] {
        service.run("/models", json!({"source": source, "name": name, "reference": true})).await.result();
    }
    for (name, _) in fixtures("formats") {
        let in_place = service.run("/attributions", json!({"suspect": format!("file:{name}")})).await.result();
        let sent =
            Answer::of(service.post("/attributions?depth=quick").body(tar(&service.path(&name), "top"))).await.result();
        let suspect = |result: &Value| {
            let models = result["reproduce"]["models"].as_array().unwrap();
            models.iter().find(|model| model["model"].as_str().unwrap().contains(':')).unwrap()["digest"].clone()
        };
        assert_eq!(
            (&in_place["parent"], &sent["parent"], suspect(&sent)),
            (&json!("../plain"), &json!("../plain"), suspect(&in_place)),
            "{name}"
        );
        assert_eq!(in_place["candidates"][1]["verdict"], "no_match", "{name}");
        assert!(number(&in_place["candidates"][0]["signature"]["vote_share"]) > 0.5, "{name}");
    }
    let raw = fs::read(service.path("gguf_q4_k_m/model.gguf")).unwrap();
    let model = Answer::of(service.post("/models?name=raw").body(raw)).await.result();
    assert_eq!(
        (&model["format"], &model["precision"], &model["family"]),
        (&json!("gguf"), &json!("q5"), &json!("llama"))
    );
    let part = "file:gguf_split/model-00002-of-00003.gguf";
    assert_eq!(
        service.run("/attributions", json!({"suspect": part, "depth": "quick"})).await.result()["parent"],
        "../plain"
    );
    service.stop().await;
}

#[tokio::test]
async fn an_adapters_identity_includes_its_base_and_a_registered_one_keeps_it() {
    let service = Service::start().await;
    copy_fixture("formats/lora", &service.path("adapter"));
    let register = |name: &'static str| service.run("/models", json!({"source": "file:adapter", "name": name}));
    register("lost").await.assert_problem("model_not_found", "the adapter's base ../plain");

    copy_fixture("formats/plain", &service.path("plain"));
    let first = register("first").await.result();
    copy_fixture("formats/gptq", &service.path("packed"));
    service.run("/models", json!({"source": "file:packed", "name": "../plain"})).await.result();
    let second = register("second").await.result();
    assert_ne!(first["digest"], second["digest"]);
    assert_eq!((&first["format"], &second["format"]), (&json!("safetensors+lora"), &json!("gptq+lora")));
    let discovery = service.run("/discoveries", json!({"model": "first", "groups": ["cats"]})).await.result();
    assert_eq!(discovery["reproduce"]["models"][1]["digest"], first["digest"]);

    edit_json(&service.path("adapter/adapter_config.json"), |config| {
        config["base_model_name_or_path"] = "../adapter".into()
    });
    register("loop").await.assert_problem("unsupported_format", "itself an adapter");
    service.stop().await;
}

#[test]
fn an_adapter_beside_whole_weights_is_applied_to_them_only_if_it_says_so() {
    let folder = tempfile::tempdir().unwrap();
    ["formats/plain", "formats/lora_dora"].iter().for_each(|name| copy_fixture(name, folder.path()));
    assert!(outputs(folder.path(), Compute::cpu()).unwrap_err().detail.contains("two sets of weights"));
    edit_json(&folder.path().join("adapter_config.json"), |config| {
        (config["base_model_name_or_path"], config["target_parameters"]) = (".".into(), json!([]))
    });
    assert_gives(folder.path(), Compute::cpu(), &expected("formats/lora_dora")[0], "the pair");
}

#[test]
fn any_other_packing_is_refused_by_its_name() {
    let set =
        |key: &'static str, value: Value| move |json: &mut Value| json["quantization_config"][key] = value.clone();
    let adapt = |key: &'static str, value: Value| move |json: &mut Value| json[key] = value.clone();
    type Edit<'a> = &'a dyn Fn(&mut Value);
    let cases: [(&str, &str, Edit<'_>, &str); 11] = [
        ("gptq", "config.json", &set("quant_method", "exl2".into()), "exl2"),
        ("gptq", "config.json", &set("checkpoint_format", "marlin".into()), "marlin"),
        ("gptq", "config.json", &adapt("quantization_config", Value::Null), "no quantization_config"),
        ("awq", "config.json", &set("version", "GEMV".into()), "gemv"),
        ("compressed_int4", "config.json", &set("format", "nvfp4-pack-quantized".into()), "nvfp4"),
        ("compressed_int4", "config.json", &set("transform_config", json!({"config_groups": {}})), "transform"),
        ("mlx", "config.json", &|json| json["quantization"]["mode"] = "mxfp4".into(), "mxfp4"),
        ("bitsandbytes_int8", "config.json", &adapt("quantization_config", Value::Null), "holds integers"),
        ("lora", "adapter_config.json", &adapt("peft_type", "IA3".into()), "IA3"),
        ("lora", "adapter_config.json", &adapt("init_lora_weights", "pissa".into()), "pissa"),
        ("lora", "adapter_config.json", &adapt("layer_replication", json!([[0, 2], [1, 2]])), "layer_replication"),
    ];
    for (name, file, edit, cause) in cases {
        let folder = tempfile::tempdir().unwrap();
        copy_fixture(&format!("formats/{name}"), folder.path());
        edit_json(&folder.path().join(file), edit);
        let error = outputs(folder.path(), Compute::cpu()).unwrap_err();
        assert!(error.code.to_string() == "unsupported_format" && error.detail.contains(cause), "{error}");
    }
}

#[test]
fn older_gptq_settings_in_a_file_of_their_own_are_read() {
    let folder = tempfile::tempdir().unwrap();
    copy_fixture("formats/gptq", folder.path());
    edit_config(folder.path(), "quantization_config", Value::Null);
    fs::write(folder.path().join("quantize_config.json"), r#"{"bits": 4, "group_size": 16, "desc_act": true}"#)
        .unwrap();
    assert_gives(folder.path(), Compute::cpu(), &expected("formats/gptq")[0], "gptq");
}

#[test]
fn an_adapter_that_does_not_fit_its_base_is_refused_rather_than_left_out() {
    let folder = tempfile::tempdir().unwrap();
    ["formats/plain", "formats/lora"].iter().for_each(|name| copy_fixture(name, folder.path()));
    edit_json(&folder.path().join("adapter_config.json"), |config| config["base_model_name_or_path"] = ".".into());
    edit_tensors(&folder.path().join("adapter_model.safetensors"), |tensors| {
        *tensors =
            std::mem::take(tensors).into_iter().map(|(name, tensor)| (name.replace(".1.", ".7."), tensor)).collect()
    });
    assert!(outputs(folder.path(), Compute::cpu()).unwrap_err().detail.contains("layers.7.self_attn"));
}

#[test]
fn awqs_activation_scales_are_divided_out_where_an_mlp_has_no_gate() {
    let folder = tempfile::tempdir().unwrap();
    copy_fixture("families/gpt_neox", folder.path());
    edit_tensors(&folder.path().join("model.safetensors"), |tensors| {
        let down = &mut tensors.get_mut("gpt_neox.layers.1.mlp.dense_4h_to_h.weight").unwrap().2;
        let doubled = |bits: [u8; 2]| (half::bf16::from_le_bytes(bits) * half::bf16::from_f32(2.0)).to_le_bytes();
        down.as_chunks_mut().0.iter_mut().step_by(2).for_each(|bits| *bits = doubled(*bits));
        let scales = [2f32, 1.0].map(f32::to_le_bytes).concat().repeat(32);
        tensors.insert("gpt_neox.layers.1.mlp.act.scales".into(), (safetensors::Dtype::F32, vec![64], scales));
    });
    assert_gives(folder.path(), Compute::cpu(), &expected("families/gpt_neox")[0], "the scaled copy");
}
