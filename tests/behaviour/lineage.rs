//! The second looks, the relation, merges, claims and the false-match rate.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Llama, NEURONS, Service, attribute, copy_fixture, items, number};

fn quick() -> Value {
    json!({"depth": "quick"})
}

/// Wide enough that the few dimensions of a tiny model do not blur what is measured.
fn base(seed: u64) -> Llama {
    Llama::sized(seed, 6, 256)
}

#[tokio::test]
async fn each_disguise_is_found_by_its_look_and_accuses_no_stranger() {
    let (service, parent) = (Service::start().await, base(1));
    service.register("parent", &parent).await;
    service.register("stranger", &base(2)).await;
    let turned =
        |model: Llama| Llama { head: Some(model.embedding.clone()), embedding: base(7).embedding, ..model }.laundered();
    for (suspect, look, at_quick) in [
        (parent.clone().split(4).laundered(), "pieces", "derived"),
        (parent.clone().scattered(8), "pieces", "derived"),
        (Llama { embedding: base(7).embedding, ..parent.clone() }, "graft", "no_match"),
        (turned(parent.clone()), "head", "no_match"),
    ] {
        assert_eq!(attribute(&service, &suspect, quick()).await["verdict"], at_quick, "{look}");
        let result = attribute(&service, &suspect, json!({})).await;
        let [first, second] = [0, 1].map(|index| &result["candidates"][index]);
        assert_eq!((&result["parent"], &first["neuron_match"]["look"]), (&json!("parent"), &json!(look)));
        assert_eq!(second["verdict"], "no_match", "{look}");
        assert!(number(&first["neuron_match"]["best_pair"]) >= 56.0, "{look}");
    }

    // A tokenizer that calls every word by another's name, and puts the names back in each text.
    let suspect = service.add("enciphered", &parent.laundered());
    crate::support::edit_json(&service.path("enciphered/tokenizer.json"), |tokenizer| {
        let vocab = tokenizer["model"]["vocab"].as_object().unwrap();
        let renamed = vocab.iter().map(|(word, id)| {
            (
                if word.starts_with('<') {
                    word.clone()
                } else {
                    word.replace('e', "E").replace('a', "A").replace('o', "O").replace('i', "I")
                },
                id.clone(),
            )
        });
        tokenizer["model"]["vocab"] = renamed.collect::<serde_json::Map<_, _>>().into();
        let swaps = ["e", "a", "o", "i"]
            .map(|letter| json!({"type": "Replace", "pattern": {"String": letter}, "content": letter.to_uppercase()}));
        tokenizer["normalizer"] = json!({"type": "Sequence", "normalizers": [{"type": "Lowercase"}, {"type": "Sequence", "normalizers": swaps}]});
    });
    let result = service.run("/attributions", json!({"suspect": suspect})).await.result();
    assert_eq!(
        (&result["parent"], &result["candidates"][0]["neuron_match"]["look"]),
        (&json!("parent"), &json!("live"))
    );
    service.stop().await;
}

#[tokio::test]
async fn the_relation_and_the_nearest_relative_are_named() {
    let (service, base) = (Service::start().await, base(1));
    let (tuned, adapted) = (base.clone().noisy(0.05), base.clone().changed(3, 0.1, |name| name.contains("v_proj")));
    for (name, model) in [("base", &base), ("tuned", &tuned), ("adapted", &adapted), ("stranger", &self::base(2))] {
        service.register(name, model).await;
    }
    let kept: Vec<_> = (0..NEURONS).map(|neuron| (neuron, 1.0)).collect();
    for (suspect, parent, relation) in [
        (tuned.clone(), "tuned", "identical"),
        (tuned.clone().rounded(0.04), "tuned", "quantized"),
        (base.clone().rounded(0.002), "base", "quantized"),
        (adapted.clone().rounded(0.04), "adapted", "quantized"),
        (base.clone().changed(4, 0.05, |_| true), "base", "fine_tuned"),
        (base.clone().changed(4, 0.05, |_| true).rounded(0.04), "base", "fine_tuned"),
        (base.clone().changed(4, 0.05, |name| name.contains("layernorm")), "base", "fine_tuned"),
        (adapted.clone().laundered(), "adapted", "restructured"),
        (base.clone().laundered(), "base", "restructured"),
        (tuned.clone().with_layers(&[0, 1, 4, 5]), "tuned", "restructured"),
        (tuned.clone().with_neurons(&kept), "tuned", "restructured"),
    ] {
        let result = attribute(&service, &suspect, quick()).await;
        assert_eq!(
            (&result["parent"], &result["relation"]),
            (&json!(parent), &json!(relation)),
            "{}",
            result["parents"]
        );
        assert_eq!(result["parents"], json!([{"model": parent, "share": 1.0, "license": null}]));
        assert!(items(&result["limits"])[0].as_str().unwrap().contains("no direction"));
    }
    tuned.write_shards(&service.path("sharded"), 3);
    assert_eq!(
        service.run("/attributions", json!({"suspect": "file:sharded"})).await.result()["relation"],
        "repackaged"
    );

    let borrowed = Llama { embedding: base.embedding.clone(), ..self::base(5) };
    for suspect in [borrowed.clone(), borrowed.laundered()] {
        let result = attribute(&service, &suspect, json!({"against": ["stranger", "base"]})).await;
        assert_eq!(
            (&result["verdict"], &result["relation"], &result["parent"]),
            (&json!("no_match"), &json!("shared_embeddings"), &Value::Null)
        );
        let [lender, stranger] = [0, 1].map(|index| &result["candidates"][index]);
        assert!(
            lender["model"] == "base"
                && number(&lender["embedding_similarity"]) > 0.999
                && number(&stranger["embedding_similarity"]) < 0.2
        );
        assert_eq!(stranger["tokenizer_similarity"], 1.0);
    }
    service.stop().await;
}

#[tokio::test]
async fn each_formats_own_files_have_their_relation() {
    let service = Service::start().await;
    copy_fixture("formats/plain", &service.path("plain"));
    for (name, _) in crate::support::fixtures("formats") {
        copy_fixture(&format!("formats/{name}"), &service.path(&name));
        let expected = match name.as_str() {
            "plain" => "identical",
            "bin" | "bin_views" | "bin_before_zip" | "gguf_split" => "repackaged",
            adapter if adapter.starts_with("lora") => "fine_tuned",
            _ => "quantized",
        };
        let request = json!({"suspect": format!("file:{name}"), "against": ["file:plain"], "depth": "quick"});
        assert_eq!(service.run("/attributions", request).await.result()["relation"], expected, "{name}");
    }
    service.stop().await;
}

#[tokio::test]
async fn a_merge_names_its_parents_and_shares_and_a_stitched_model_is_traced_by_layer() {
    let (service, base, stranger) = (Service::start().await, base(1), base(2));
    let [tuned, sibling] = [3, 4].map(|seed| base.clone().changed(seed, 0.1, |_| true));
    for (name, model) in [("base", &base), ("tuned", &tuned), ("sibling", &sibling), ("stranger", &stranger)] {
        service.register(name, model).await;
    }
    let with_blocks_of = |host: &Llama, donor: &Llama| {
        let mut stitched = host.clone();
        stitched.layers[4..].clone_from_slice(&donor.layers[1..3]);
        stitched
    };
    for (suspect, expected) in [
        (base.clone().merged(&tuned, 0.3), json!({"base": 0.7, "tuned": 0.3})),
        (base.clone().merged(&tuned, 0.6).rounded(0.04), json!({"tuned": 0.6, "base": 0.4})),
        (base.clone().merged(&tuned, 0.6).laundered(), json!({"tuned": 0.6, "base": 0.4})),
        (base.clone().merged(&tuned, 0.6).merged(&sibling, 0.2), json!({"tuned": 0.48, "base": 0.32, "sibling": 0.2})),
        (base.clone().merged(&stranger, 0.1), json!({"base": 0.9, "stranger": 0.1})),
        (with_blocks_of(&base, &tuned), json!({"base": 0.667, "tuned": 0.333})),
        (with_blocks_of(&stranger, &tuned), json!({"stranger": 0.667, "tuned": 0.333})),
    ] {
        let (result, expected) = (attribute(&service, &suspect, json!({})).await, expected.as_object().unwrap());
        let parents = items(&result["parents"]);
        assert_eq!(
            (&result["relation"], parents.len(), &result["parent"]),
            (&json!("merged"), expected.len(), &parents[0]["model"]),
            "{expected:?}"
        );
        for (parent, (name, share)) in parents.iter().zip(expected) {
            assert!(parent["model"] == *name && (number(&parent["share"]) - number(share)).abs() < 0.03, "{parents:?}");
        }
    }
    let result = attribute(&service, &with_blocks_of(&stranger, &tuned), json!({})).await;
    let origins = items(&result["layers"]).iter().map(|origins| json!([origins[0]["model"], origins[0]["layer"]]));
    assert_eq!(
        origins.collect::<Value>(),
        json!([["stranger", 0], ["stranger", 1], ["stranger", 2], ["stranger", 3], ["tuned", 1], ["tuned", 2]])
    );

    // A base lies between its fine-tunes, and a fine-tune beyond a merge of it. Neither is a merge.
    service.register("merge", &base.clone().merged(&tuned, 0.5)).await;
    for (suspect, against) in [(&base, ["tuned", "sibling"]), (&tuned, ["base", "merge"])] {
        assert_eq!(
            attribute(&service, suspect, json!({"against": against, "depth": "quick"})).await["relation"],
            "fine_tuned"
        );
    }
    service.stop().await;
}

#[tokio::test]
async fn claims_are_checked_against_the_evidence_and_the_licence_is_shown() {
    let service = Service::start().await;
    base(1).write(&service.path("acme/base"));
    fs::write(service.path("acme/base/README.md"), "---\rlicense: other\rlicense_name: acme-1.0\r---\r").unwrap();
    service.register("acme/base", &base(1)).await;
    service.register("rival/base", &base(2)).await;
    let suspect = service.add("suspect", &base(1).noisy(0.05));
    let card = "\u{feff}---\r\nlicense: mit\r\nbase_model:\r\n- Rival/Base\r\n- \"absent/base\"\r\n---\r\n# Ours\r\nlicense: none\r\n";
    fs::write(service.path("suspect/README.md"), card).unwrap();
    let claims = async |request: Value| {
        let result = service.run("/attributions", request).await.result();
        assert_eq!(result["suspect"]["card"]["license"], "mit");
        let claims = items(&result["claims"])
            .iter()
            .map(|claim| json!([claim["claimed_by"], claim["status"], claim["reference"]]));
        (claims.collect::<Value>(), items(&result["candidates"]).len(), result["parents"][0]["license"].clone())
    };
    let declared = [json!(["model_card", "contradicted", "rival/base"]), json!(["model_card", "not_checked", null])];
    // The claimed base is one of the references under another name, so it is compared once.
    assert_eq!(
        claims(json!({"suspect": suspect, "claimed_base": "file:acme/base", "depth": "quick"})).await,
        (json!([["request", "confirmed", "acme/base"], declared[0], declared[1]]), 2, json!("acme-1.0"))
    );
    let other = service.add("other", &base(3));
    let (found, compared, _) = claims(json!({"suspect": suspect, "claimed_base": other, "depth": "quick"})).await;
    assert_eq!((&found[0], compared), (&json!(["request", "contradicted", other]), 3));
    fs::write(service.path("other/model.safetensors"), "").unwrap();
    assert_eq!(
        claims(json!({"suspect": suspect, "claimed_base": other, "depth": "quick"})).await.0[0][1],
        "not_checked"
    );

    for broken in ["---\nbase_model: [\n---", "---\na: &a [*a, *a]\n---", "no front matter\nlicense: mit"] {
        fs::write(service.path("suspect/README.md"), broken).unwrap();
        let result = service.run("/attributions", json!({"suspect": suspect, "depth": "quick"})).await.result();
        assert_eq!(
            (&result["parent"], &result["claims"], &result["suspect"]["card"]["license"]),
            (&json!("acme/base"), &json!([]), &Value::Null)
        );
    }
    service.stop().await;
}

#[tokio::test]
async fn the_false_match_rate_grows_with_the_search() {
    let service = Service::start().await;
    let names: Vec<_> = (1..=4).map(|seed| service.add(&seed.to_string(), &base(seed))).collect();
    let suspect = base(1).noisy(0.05);
    let one = attribute(&service, &suspect, json!({"against": names[..1], "depth": "quick"})).await;
    let four = attribute(&service, &suspect, json!({"against": names, "depth": "quick"})).await;
    // Each reference has 36 layer pairs, and 6 layers whose pieces are looked for.
    assert_eq!([&one, &four].map(|result| &result["calibration"]["counts_searched"]), [42, 168]);
    let [alone, among_four] = [&one, &four].map(|result| number(&result["false_match_rate"]));
    assert!(alone > 0.0 && alone < 1e-4 && (among_four / alone - 4.0).abs() < 1e-9, "{alone} and {among_four}");
    assert!(
        number(&four["candidates"][3]["false_match_rate"]) > 0.05
            && number(&four["calibration"]["unrelated_model_pairs"]) >= 100.0
    );
    service.stop().await;
}

/// In two dimensions a neuron's input response fixes its output response, and in a few more nearly so.
#[tokio::test]
async fn embeddings_of_low_rank_accuse_nobody() {
    let service = Service::start().await;
    for rank in [2, 3, 4, 6, 10] {
        let flat = |seed| {
            let (model, words) = (Llama::sized(seed, 12, 512), base(9).embedding);
            Llama { embedding: words.subcols(0, rank) * model.embedding.subrows(0, rank), ..model }
        };
        let against = [service.add("whole", &base(2)), service.add(&format!("flat-{rank}"), &flat(3))];
        let result = attribute(&service, &flat(1), json!({"against": against})).await;
        assert!(items(&result["candidates"]).iter().all(|candidate| candidate["verdict"] != "derived"), "rank {rank}");
    }
    service.stop().await;
}

#[tokio::test]
async fn a_merges_far_parent_is_found_among_many_nearer_relatives() {
    let (service, near, far) = (Service::start().await, base(1), base(2));
    for seed in 10..17 {
        service.register(&seed.to_string(), &near.clone().changed(seed, 0.05, |_| true)).await;
    }
    service.register("near", &near).await;
    service.register("far", &far).await;
    let result = attribute(&service, &near.merged(&far, 0.45), json!({})).await;
    assert_eq!(items(&result["parents"]).iter().map(|parent| &parent["model"]).collect::<Vec<_>>(), ["near", "far"]);
    service.stop().await;
}

#[tokio::test]
async fn an_adapter_over_a_packed_base_is_a_fine_tune_of_it() {
    let service = Service::start().await;
    [("gptq", "plain"), ("lora", "lora")]
        .iter()
        .for_each(|(name, to)| copy_fixture(&format!("formats/{name}"), &service.path(to)));
    let request = json!({"suspect": "file:lora", "against": ["file:plain"], "depth": "quick"});
    assert_eq!(service.run("/attributions", request).await.result()["relation"], "fine_tuned");
    service.stop().await;
}
