//! Verdicts.

use serde_json::{Value, json};

use crate::support::{Llama, NEURONS, Service, attribute, items, number};

fn kept(neurons: impl Iterator<Item = usize>) -> Vec<(usize, f64)> {
    neurons.map(|neuron| (neuron, 1.0)).collect()
}

#[tokio::test]
async fn disguised_copies_are_attributed_to_their_parent_and_to_nothing_else() {
    let (service, parent) = (Service::start().await, Llama::new(1));
    service.register("stranger", &Llama::new(2)).await;
    service.register("parent", &parent).await;
    let widened = [kept(0..NEURONS), vec![(0, 0.0); 64]].concat();
    for (suspect, layer_map) in [
        (parent.clone().noisy(0.1), json!([0, 1, 2, 3])),
        (parent.clone().laundered(), json!([0, 1, 2, 3])),
        (parent.clone().with_layers(&[0, 3]), json!([0, 3])),
        (parent.clone().with_layers(&[0, 1, 2, 1, 2, 3]), json!([0, 1, 2, 1, 2, 3])),
        (parent.clone().with_neurons(&widened).laundered(), json!([0, 1, 2, 3])),
        (parent.clone().with_layers(&[1, 2]).with_neurons(&kept(0..96)).noisy(0.05).laundered(), json!([1, 2])),
    ] {
        let result = attribute(&service, &suspect, json!({"depth": "quick"})).await;
        assert_eq!((&result["verdict"], &result["parent"]), (&json!("derived"), &json!("parent")));
        assert_eq!(result["candidates"][0]["neuron_match"]["layer_map"], layer_map);
        assert!(result["candidates"][0]["signature"].is_null());
        assert_eq!(result["candidates"][1]["verdict"], "no_match");
        assert_eq!(result["computed_prompts"], 0);
    }
    let result = attribute(&service, &Llama::new(3), json!({"depth": "quick"})).await;
    assert_eq!(
        (&result["verdict"], &result["parent"], &result["relation"]),
        (&json!("no_match"), &Value::Null, &json!("unrelated"))
    );
    service.stop().await;
}

#[tokio::test]
async fn degenerate_neurons_neither_accuse_a_stranger_nor_hide_a_parent() {
    let service = Service::start().await;
    let mostly_one_neuron = [kept(0..NEURONS), vec![(5, 1.0); 1500]].concat();
    let tied = |mut model: Llama| {
        let layer = &mut model.layers[0];
        layer.insert("post_attention_layernorm", faer::Mat::ones(32, 1));
        layer.insert("mlp.down_proj", layer["mlp.gate_proj"].transpose().to_owned());
        model
    };
    let damages: [&dyn Fn(Llama) -> Llama; 6] = [
        &|model| model.with_constant_neurons(0..48, 0.0),
        &|model| model.with_constant_neurons(0..48, 0.1),
        &|model| model.with_neurons(&mostly_one_neuron),
        &|model| model.with_zero_block(1),
        &|model| model.with_zero_block(0).with_zero_block(1).with_zero_block(2),
        &tied,
    ];
    for (index, damage) in damages.iter().enumerate() {
        // The stranger even has the parent's embedding, so that equal neurons respond alike.
        let (parent, stranger) = (Llama::new(1), Llama { embedding: Llama::new(1).embedding, ..Llama::new(2) });
        let against =
            [service.add(&format!("damaged-{index}"), &damage(parent.clone())), service.add("whole", &parent)];
        for (suspect, verdict) in [
            (damage(stranger), "no_match"),
            (damage(parent.clone().noisy(0.02)), "derived"),
            (parent.noisy(0.02), "derived"),
        ] {
            let result = attribute(&service, &suspect, json!({"against": against, "depth": "quick"})).await;
            assert!(
                items(&result["candidates"]).iter().all(|candidate| candidate["verdict"] == verdict),
                "damage {index}, {verdict}: {}",
                result["candidates"][1]["reason"]
            );
        }
    }
    service.stop().await;
}

#[tokio::test]
async fn what_could_not_be_compared_is_inconclusive_unless_another_reference_matches() {
    let service = Service::start().await;
    let (parent, stranger, broken) = (
        service.add("parent", &Llama::new(1)),
        service.add("stranger", &Llama::new(2)),
        service.add("broken", &Llama::new(3)),
    );
    std::fs::write(service.path("broken/model.safetensors"), "").unwrap();
    let narrow = service.add("narrow", &Llama::sized(4, 2, 40));
    let suspect = Llama::new(1).noisy(0.1);
    for (other, cause) in [(&broken, "truncated"), (&narrow, "usable neurons")] {
        let result = attribute(&service, &suspect, json!({"against": [stranger, other], "depth": "quick"})).await;
        assert_eq!(result["verdict"], "inconclusive");
        assert!(result["candidates"][0]["reason"].as_str().unwrap().contains(cause));
        assert_eq!(
            attribute(&service, &suspect, json!({"against": [other, parent], "depth": "quick"})).await["parent"],
            parent
        );
    }

    let mut foreign = Llama::new(5);
    foreign.embedding = foreign.embedding.subrows(0, 100).to_owned();
    let result = attribute(&service, &foreign, json!({"against": [stranger], "depth": "quick"})).await;
    assert!(result["candidates"][0]["reason"].as_str().unwrap().contains("tokenizers share only"));
    service.stop().await;
}

#[tokio::test]
async fn the_nearest_relative_is_the_parent_and_wins_the_signatures_votes() {
    let (service, base) = (Service::start().await, Llama::new(1));
    let tuned = base.clone().noisy(0.2);
    for (name, model) in [("base", &base), ("stranger", &Llama::new(2)), ("tuned", &tuned)] {
        service.register(name, model).await;
    }
    let result = attribute(&service, &tuned.clone().laundered(), json!({})).await;
    assert_eq!(
        items(&result["candidates"]).iter().map(|candidate| &candidate["model"]).collect::<Vec<_>>(),
        ["tuned", "base", "stranger"]
    );
    // Laundering changes no output, so once aligned the states are the parent's own.
    let signature = &result["candidates"][0]["signature"];
    assert!(number(&signature["similarity"]) > 0.9999, "{signature}");
    assert_eq!(
        (&signature["vote_share"], &signature["pca_vote_share"], &signature["groups"][9]["vote_share"]),
        (&json!(1.0), &json!(1.0), &json!(1.0))
    );
    assert_eq!(result["computed_prompts"], 200 + 3 * 410 + 2 * 256);

    // The references' subspaces are stored, so a new process runs only the suspect.
    let service = service.restart(|_| {}).await;
    let again = attribute(&service, &tuned, json!({})).await;
    assert_eq!((&again["computed_prompts"], &again["relation"]), (&json!(200 + 256), &json!("identical")));
    assert_eq!(again["reproduce"]["sampling_seed"], result["reproduce"]["sampling_seed"]);
    service.stop().await;
}

#[tokio::test]
async fn the_quick_screen_finds_a_single_grafted_block() {
    let service = Service::start().await;
    let (parent, mut suspect) = (Llama::sized(1, 24, 512), Llama::sized(2, 24, 512));
    (suspect.embedding, suspect.layers[7]) = (parent.embedding.clone(), parent.layers[19].clone());
    let against = [service.add("parent", &parent)];
    let (quick, full) = (
        attribute(&service, &suspect, json!({"against": against, "depth": "quick"})).await,
        attribute(&service, &suspect, json!({"against": against})).await,
    );
    assert_eq!((&quick["search"]["screened_with"], &full["search"]["screened_with"]), (&json!(8), &Value::Null));
    let mut expected = vec![None; 24];
    expected[7] = Some(19);
    for result in [quick, full] {
        assert_eq!(result["candidates"][0]["neuron_match"]["layer_map"], json!(expected));
    }
    service.stop().await;
}

#[tokio::test]
async fn a_suspect_that_cannot_be_run_still_gets_its_verdict() {
    let service = Service::start().await;
    let (parent, suspect) = (service.add("parent", &Llama::new(1)), service.add("suspect", &Llama::new(1).noisy(0.1)));
    let config = std::fs::read_to_string(service.path("suspect/config.json")).unwrap();
    std::fs::write(
        service.path("suspect/config.json"),
        config.replacen('{', r#"{"rope_scaling": {"type": "unheard"},"#, 1),
    )
    .unwrap();
    let result = service.run("/attributions", json!({"suspect": suspect, "against": [parent]})).await.result();
    assert_eq!(result["verdict"], "derived");
    assert_eq!(result["candidates"][0]["signature_error"]["code"], "unsupported_architecture");
    service.run("/discoveries", json!({"model": suspect})).await.assert_problem("unsupported_architecture", "unheard");
    service.stop().await;
}

#[tokio::test]
async fn a_large_library_is_screened_thinly_yet_the_parent_and_its_layer_map_are_whole() {
    let (service, parent) = (Service::start().await, Llama::sized(1, 24, 256));
    let sibling = parent.clone().with_neurons(&kept(0..96));
    let against = [
        service.add("deep", &Llama::sized(2, 600, NEURONS)),
        service.add("sibling", &sibling),
        service.add("parent", &parent),
    ];
    let result = attribute(
        &service,
        &parent.with_neurons(&kept(0..160)).noisy(0.1),
        json!({"against": against, "depth": "quick"}),
    )
    .await;
    assert_eq!((&result["search"]["screened_with"], &result["parent"]), (&json!(1), &json!("file:parent")));
    assert_eq!(result["candidates"][0]["neuron_match"]["layer_map"], json!((0..24).collect::<Vec<_>>()));
    service.stop().await;
}
