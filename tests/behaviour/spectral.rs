//! Spectral reports, against PyTorch, NumPy and scikit-learn on a tiny model.

use itertools::Itertools;
use reqwest::multipart::Form;
use serde_json::{Value, json};

use crate::support::{Answer, Llama, Service, assert_close, expected, files_under, fixture, items, number, numbers};

/// A service that holds the fixture's sets, each under the name `own`.
async fn service() -> Service {
    let service = Service::start().await;
    for (route, file) in
        [("concept-sets", "concepts.csv"), ("treebanks", "treebank.conllu"), ("corpora", "paired.jsonl")]
    {
        let body = std::fs::read(fixture("spectral").join(file)).unwrap();
        assert_eq!(Answer::of(service.post(&format!("/{route}?name=own")).body(body)).await.status, 201);
    }
    service
}

async fn report(service: &Service, mut request: Value) -> Answer {
    (request["model"], request["concept_set"]) = ("file:llama".into(), "own".into());
    service.run("/spectral-reports", request).await
}

#[track_caller]
fn assert_near(ours: &Value, expected: &Value, keys: &[&str], tolerance: f64) {
    for key in keys {
        assert!(
            (number(&ours[key]) - number(&expected[key])).abs() <= tolerance,
            "{key}: {} is not {}",
            ours[key],
            expected[key]
        );
    }
}

#[tokio::test]
async fn the_default_report_agrees_with_numpy_and_scikit_learn() {
    let (service, expected) = (service().await, expected("spectral"));
    let job = report(&service, json!({})).await;
    let result = job.result();
    assert_near(&result["spectrum"], &expected["spectrum"], &["condition_number"], 1e-6);
    assert_near(&result["random_directions"], &expected["random_directions"], &["gini", "scm"], 0.01);
    for analysis in ["difference_of_means", "unembedding"] {
        let (ours, expected) = (&result[analysis], &expected[analysis]);
        assert_near(ours, expected, &["gini", "scm"], 1e-5);
        assert_near(&ours["matched_null"], &expected["matched_null"], &["gini"], 0.02);
        "abcd".chars().map(String::from).for_each(|name| {
            assert_near(&ours["concepts"][&name], &expected["concepts"][&name], &["gini", "scm"], 1e-5)
        });
        assert_eq!(
            (items(&ours["curve"]).len(), &ours["category_tests"][0]["categories"]),
            (items(&result["spectrum"]["curve_counts"]).len(), &json!(["early", "late"]))
        );
    }
    for (name, expected) in expected["probes"].as_object().unwrap() {
        assert_near(&result["probes"]["concepts"][name], expected, &["gini", "accuracy"], 1e-4);
    }
    assert_eq!(
        (&result["unembedding"]["concepts"]["a"]["pairs"], &result["difference_of_means"]["concepts"]["a"]["pairs"]),
        (&json!(5), &json!(6))
    );

    let file = service.get(&format!("/jobs/{}/artifacts/directions.safetensors", job.id())).await.bytes;
    let directions = candle_core::safetensors::load_buffer(&file, &candle_core::Device::Cpu).unwrap();
    assert_eq!(directions.len(), 12);
    assert_close(
        &[directions["probes/b"].to_vec1::<f32>().unwrap().iter().map(|&x| f64::from(x * x)).sum()],
        &[1.0],
        1e-5,
    );

    let layers = report(&service, json!({"analyses": ["by_layer"]})).await.result()["by_layer"].clone();
    assert_near(&layers[2], &result["difference_of_means"], &["gini", "scm"], 1e-9);
    assert_ne!(layers[0]["gini"], layers[2]["gini"]);
    service.stop().await;
}

#[tokio::test]
async fn a_spectrum_is_over_the_tokens_asked_for_and_is_stored() {
    let service = service().await;
    Answer::of(service.post("/corpora?name=tiny").body("house cats\ncats catch prey?")).await;
    let spectrum = async |mut request: Value| {
        request["analyses"] = json!(["spectrum"]);
        report(&service, request).await.result()["spectrum"].clone()
    };
    let (all, tiny) = (spectrum(json!({})).await, spectrum(json!({"corpus": "tiny"})).await);
    assert_eq!((&tiny["tokens"], &tiny["rank"], &tiny["condition_number"]), (&json!(5), &json!(5), &Value::Null));
    assert_eq!(spectrum(json!({"corpus": "tiny", "centre": true})).await["rank"], 4);
    let vocabulary: Value = serde_json::from_slice(&std::fs::read(fixture("llama/tokenizer.json")).unwrap()).unwrap();
    let lettered = vocabulary["model"]["vocab"]
        .as_object()
        .unwrap()
        .keys()
        .filter(|token| !token.starts_with('<') && token.contains(char::is_alphabetic));
    assert_eq!(spectrum(json!({"script": "latin"})).await["tokens"], lettered.count());
    assert_eq!(spectrum(json!({})).await, all);
    let stored: i64 =
        sqlx::query_scalar("SELECT count(*) FROM derivations").fetch_one(&service.server.store.pool).await.unwrap();
    assert_eq!(stored, 4);

    for (request, code, cause) in [
        (json!({"script": "Han"}), "bad_dataset", "only 0 of the model's tokens"),
        (json!({"script": "Elvish"}), "invalid_request", "Unicode script"),
        (json!({"corpus": "tiny", "analyses": ["split_injection"]}), "bad_dataset", "bottom band is arbitrary"),
        (json!({"analyses": ["sae"]}), "invalid_request", "`sae`"),
        (json!({"analyses": ["pos_probing"]}), "not_found", "CoNLL-U"),
        (json!({"analyses": ["transport"], "corpus": "tiny"}), "invalid_request", "paired_contexts"),
        (json!({"analyses": ["spectra"]}), "invalid_request", "spectra"),
    ] {
        report(&service, request).await.assert_problem(code, cause);
    }
    service.stop().await;
}

#[tokio::test]
async fn a_concept_that_cannot_be_used_is_listed_with_the_reason() {
    let service = Service::start().await;
    let files = [
        ("good.txt", "cats\triver\nhouse\tprey\nsteel\tglass"),
        ("circular.txt", "cats\triver\nriver\tcats"),
        ("empty.txt", ""),
        ("long.txt", "house cats\tpet cats"),
    ];
    let form = files.into_iter().fold(Form::new().text("name", "own"), |form, (name, text)| {
        form.part("file", reqwest::multipart::Part::text(text).file_name(name))
    });
    assert_eq!(Answer::of(service.post("/concept-sets").multipart(form)).await.status, 201);
    let result = report(&service, json!({})).await.result();
    let names = |list: &Value| list.as_object().unwrap().keys().join(" ");
    for (analysis, usable, unusable) in [
        ("difference_of_means", "good long", "circular empty"),
        ("probes", "good", "circular empty long"),
        ("unembedding", "good", "circular empty long"),
    ] {
        assert_eq!(
            (names(&result[analysis]["concepts"]), names(&result[analysis]["unusable"])),
            (usable.into(), unusable.into())
        );
    }
    assert_eq!(
        result["unembedding"]["unusable"]["long"],
        "it has 0 pairs in which both words are one token, and needs 3"
    );
    service.stop().await;
}

#[tokio::test]
async fn injection_agrees_with_a_pytorch_hook() {
    let (service, expected) = (service().await, expected("spectral"));
    let request = |scale: &str, alphas: Value| json!({"analyses": ["split_injection"], "passages": expected["passages"], "layers": [1, 0], "alphas": alphas, "alpha_scale": scale});
    let injection = report(&service, request("relative", json!([0.3]))).await.result()["split_injection"].clone();
    let measures = |cell: &Value| ["log_perplexity_change", "kl", "shift"].map(|key| number(&cell[key]));
    for (ours, expected) in items(&injection["cells"]).iter().zip_eq(items(&expected["split_injection"])) {
        assert!(["concept", "band", "layer"].iter().all(|key| ours[key] == expected[key]));
        assert_close(&measures(ours), &measures(expected), 2e-3);
    }
    let mean_of = |band: &str| {
        items(&injection["cells"]).iter().filter(|cell| cell["band"] == band).map(|cell| measures(cell)[0]).sum::<f64>()
            / 8.0
    };
    assert_close(
        &[number(&injection["summary"][2]["top_less_bottom"]["difference"]["mean"])],
        &[mean_of("top") - mean_of("bottom")],
        1e-9,
    );

    let size = 0.3 * number(&injection["layers"][0]["median_residual_norm"]);
    let absolute = report(&service, request("absolute", json!([size, 0]))).await.result()["split_injection"].clone();
    assert_close(&measures(&absolute["cells"][0]), &measures(&injection["cells"][0]), 1e-3);
    assert_close(&measures(&absolute["cells"][12]), &[0.0; 3], 1e-3);
    service.stop().await;
}

#[tokio::test]
async fn probing_and_transport_agree_with_scikit_learn_and_numpy_and_pool_across_models() {
    let (service, expected) = (service().await, expected("spectral"));
    let result = report(
        &service,
        json!({"analyses": ["pos_probing", "transport"], "treebank": "own", "paired_contexts": "own"}),
    )
    .await
    .result();
    let (probing, theirs) = (&result["pos_probing"], &expected["pos_probing"]);
    assert_eq!(probing["words"], theirs["words"]);
    let bands = (0..3)
        .cartesian_product(["top", "bottom"])
        .map(|(size, end)| (&probing["bands"][size][end], &theirs["bands"][size][end]));
    for (ours, theirs) in bands.chain([(&probing["full"], &theirs["full"])]) {
        assert_near(ours, &json!({"accuracy": theirs}), &["accuracy"], 0.005);
    }
    for method in ["naive", "whitened"] {
        assert_near(&result["transport"][method], &json!({"cosine": expected["transport"][method]}), &["cosine"], 1e-4);
    }

    let models = json!(["file:llama", "file:gpt2", service.add("third", &Llama::new(1))]);
    let request = json!({"models": models, "analyses": ["spectral", "pos_probing", "transport"], "concept_set": "own", "treebank": "own", "paired_contexts": "own"});
    let across = service.run("/comparisons", request).await.result();
    assert_near(
        &across["spectral"]["models"][0]["difference_of_means"],
        &expected["difference_of_means"],
        &["gini"],
        1e-5,
    );
    assert_eq!(
        (
            items(&across["spectral"]["scm_correlation"]).len(),
            &across["spectral"]["scm_correlation"][0]["correlation"]["n"]
        ),
        (3, &json!(4))
    );
    assert_eq!(
        (&across["pos_probing"]["models"][0]["bands"], &across["pos_probing"]["gap_against_size"]["n"]),
        (&probing["bands"], &json!(3))
    );
    assert_eq!(
        (&across["transport"]["models"][0]["fake"], &across["transport"]["whitened_less_fake"]["n"]),
        (&result["transport"]["fake"]["cosine"], &json!(3))
    );
    assert!(across["geometry"].is_null());
    service.stop().await;
}

#[tokio::test]
async fn every_autoencoder_format_encodes_as_published() {
    let (service, expected) = (service().await, expected("spectral"));
    for (folder, expected) in expected["sae"].as_object().unwrap() {
        let mut form = Form::new();
        for file in files_under(&fixture("spectral/saes").join(folder)) {
            form = form.file("file", file).await.unwrap();
        }
        let stored = Answer::of(service.post("/saes").multipart(form)).await;
        // A form loses the folder's name, which is all that says the layer in two of the formats.
        for request in
            [json!({"sae": format!("file:spectral/saes/{folder}")}), json!({"sae": stored.id(), "sae_layer": 1})]
        {
            let mut request = request;
            (request["analyses"], request["top_ks"]) = (json!(["sae"]), json!([5]));
            let top = report(&service, request).await.result()["sae"]["by_top_k"][0].clone();
            for (name, expected) in expected.as_object().unwrap() {
                let features = items(&top["top_features"][name]);
                assert_eq!(
                    json!(features.iter().map(|one| &one["feature"]).collect_vec()),
                    expected["features"],
                    "{folder}"
                );
                assert_close(
                    &features.iter().map(|one| number(&one["difference"])).collect_vec(),
                    &numbers(&expected["differences"]),
                    1e-3,
                );
                assert_near(&top["concepts"][name], expected, &["gini"], 1e-5);
                let shares = items(&top["shared_features"])
                    .iter()
                    .any(|shared| items(&shared["concepts"]).contains(&json!(name)));
                assert_eq!(top["without_shared"]["concepts"][name]["gini"] != top["concepts"][name]["gini"], shares);
            }
        }
        if folder.contains('/') {
            report(&service, json!({"sae": stored.id()})).await.assert_problem("invalid_request", "sae_layer");
        }
        assert_eq!(service.delete(&format!("/saes/{}", stored.id())).await.status, 204);
    }
    let lone = Form::new().file("file", fixture("spectral/saes/topk/sae_weights.safetensors")).await.unwrap();
    Answer::of(service.post("/saes").multipart(lone)).await.assert_problem("bad_dataset", "cfg.json");
    assert_eq!(service.blobs(), 0);
    service.stop().await;
}
