//! Reports, their plots, the family tree and the dashboard's files. `tests/browser` drives the dashboard.

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Answer, Llama, Service, assert_close, fixture, forebear, items, number};

const HOSTILE: &str = "=<script>alert(1)</script>";

async fn text(service: &Service, job: &Answer, part: &str) -> String {
    let answer = service.get(&format!("/jobs/{}/{part}", job.id())).await;
    assert_eq!(answer.status, 200, "{part}: {}", answer.json);
    String::from_utf8(answer.bytes).unwrap()
}

/// One column of one series of a plot.
async fn plotted(service: &Service, job: &Answer, plot: &str, series: &str, column: usize) -> Vec<f64> {
    let table = text(service, job, &format!("plots/{plot}.csv")).await;
    let rows = csv::Reader::from_reader(table.as_bytes()).into_records().map(Result::unwrap);
    rows.filter(|row| &row[0] == series).map(|row| row[column].parse().unwrap()).collect()
}

#[tokio::test]
async fn every_kind_of_job_has_a_page_that_stands_alone_and_plots_its_own_figures() {
    let service = Service::start().await;
    for (route, file) in
        [("treebanks", "treebank.conllu"), ("corpora", "paired.jsonl"), ("concept-sets", "concepts.csv")]
    {
        Answer::of(
            service.post(&format!("/{route}?name=own")).body(std::fs::read(fixture("spectral").join(file)).unwrap()),
        )
        .await
        .id();
    }
    let (parent, sets) = (Llama::new(1), json!({"treebank": "own", "paired_contexts": "own", "concept_set": "own"}));
    let run = async |route: &str, mut request: Value, more: &Value| {
        request.as_object_mut().unwrap().extend(more.as_object().cloned().into_iter().flatten());
        request["label"] = HOSTILE.into();
        service.run(route, request).await
    };
    let model = run(
        "/models",
        json!({"source": service.add("parent", &parent), "name": HOSTILE, "reference": true}),
        &Value::Null,
    )
    .await;
    let audit = run("/attributions", json!({"suspect": service.add("child", &parent.noisy(0.1))}), &Value::Null).await;
    let discovery = run("/discoveries", json!({"model": "file:llama", "groups": ["cats"]}), &Value::Null).await;
    let projection = run("/projections", json!({"discovery": discovery.id(), "texts": [HOSTILE]}), &Value::Null).await;
    let sweep = run(
        "/sweeps",
        json!({"model": "file:llama", "groups": ["cats"], "controls": true, "alphas": [0, 1]}),
        &Value::Null,
    )
    .await;
    let spectral = run(
        "/spectral-reports",
        json!({"model": "file:llama", "alphas": [0.3], "passages": ["How do cats hunt?"]}),
        &sets,
    )
    .await;
    let analyses = ["geometry", "spectral", "pos_probing", "transport"];
    let comparison =
        run("/comparisons", json!({"models": ["file:llama", HOSTILE], "analyses": ["geometry"]}), &Value::Null).await;
    let tables = run("/comparisons", json!({"models": ["file:llama", "file:gpt2"], "analyses": analyses}), &sets).await;
    // A report holds all that it shows.
    service.delete(&format!("/models/{}", model.result()["id"].as_str().unwrap())).await;

    let pages = [
        (&model, &["files"][..]),
        (&audit, &["match-1", "candidates", "null", "votes"]),
        (&discovery, &["selectivity", "eigenvalues"]),
        (&projection, &["distances-1"]),
        (&sweep, &["kl-invariant", "kl-nuisance", "kl-by-alpha", "controls-changing"]),
        (
            &spectral,
            &[
                "spectrum",
                "curve-probes",
                "concepts-difference-of-means",
                "injection-1",
                "parts-of-speech",
                "transport",
            ],
        ),
        (&comparison, &["invariant-t-sne", "random-pca"]),
        (&tables, &["gini", "parts-of-speech", "transport"]),
    ];
    for (job, plots) in pages {
        let page = text(&service, job, "report").await;
        let order = ["<h1>", "<figure", "What this does not show", "What reproduces it"]
            .map(|part| page.find(part).expect(part));
        assert!(order.is_sorted() && page.contains("default-src") && page.contains("alert(1)"));
        assert!(
            !["<script", "src=", "href=\"http", "NaN"].iter().any(|part| page.split("base64,").any(|piece| piece
                .split_once('"')
                .unwrap()
                .1
                .contains(part)))
        );
        for plot in plots {
            assert!(
                page.contains(&text(&service, job, &format!("plots/{plot}.svg")).await)
                    && page.contains(&format!("{plot}.csv")),
                "{plot}"
            );
        }
    }
    assert!(text(&service, &audit, "report").await.contains("64 were found in the suspect"));
    assert!(text(&service, &audit, "plots/candidates.csv").await.contains(&format!("neurons found,64,'{HOSTILE}")));
    let column = |all: &Value, pointer: &str| {
        items(all).iter().map(|at| number(at.pointer(pointer).unwrap())).collect::<Vec<_>>()
    };
    let selectivity = column(&discovery.result()["groups"][0]["layers"], "/selectivity/pca/all");
    assert_close(&plotted(&service, &discovery, "selectivity", "PCA of equal rank", 2).await, &selectivity, 1e-12);
    let cells = items(&sweep.json["result"]["cells"])
        .iter()
        .filter(|cell| cell["component"] == "nuisance" && cell["donor"] == "changing" && cell["alpha"] == 1.0);
    assert_close(
        &plotted(&service, &sweep, "kl-nuisance", "from a changed meaning", 2).await,
        &column(&cells.cloned().collect(), "/kl"),
        1e-12,
    );
    service.get(&format!("/jobs/{}/plots/other.svg", sweep.id())).await.assert_problem("not_found", "kl-invariant");
    service.stop().await;
}

#[test]
fn the_command_writes_the_report_with_the_names_as_typed() {
    let folder = tempfile::tempdir().unwrap();
    Llama::new(1).write(&folder.path().join("ours"));
    Llama::new(2).write(&folder.path().join("theirs"));
    let output =
        forebear(folder.path(), "attribute theirs --against ours --depth quick --report report.html").output().unwrap();
    let page = std::fs::read_to_string(folder.path().join("report.html")).unwrap();
    assert!(
        output.status.success() && page.contains("<h1>theirs shares weights with none of the references</h1>"),
        "{page}"
    );
}

#[tokio::test]
async fn the_family_tree_has_one_link_for_two_relatives_that_find_each_other() {
    let service = Service::start().await;
    service.register("base", &Llama::new(1)).await;
    service.register("tuned", &Llama::new(1).noisy(0.1)).await;
    let source = service.add("pretender", &Llama::new(2));
    std::fs::write(service.path("pretender/README.md"), "---\nbase_model: base\n---\n").unwrap();
    service
        .run("/models", json!({"source": source, "name": "pretender", "reference": true, "depth": "quick"}))
        .await
        .result();
    for (suspect, other) in [("base", "tuned"), ("tuned", "base")] {
        service.run("/attributions", json!({"suspect": suspect, "against": [other], "depth": "quick"})).await.result();
    }
    let tree = service.get("/family-tree").await.json;
    let links =
        items(&tree["links"]).iter().map(|link| ["child", "parent", "evidence", "relation"].map(|field| &link[field]));
    assert_eq!(
        json!(links.collect::<Vec<_>>()),
        json!([["pretender", "base", "declared", null], ["tuned", "base", "measured", "fine_tuned"]])
    );

    let page = Answer::of(service.anonymous(Method::GET, "/")).await;
    assert!(
        page.status == 200 && page.headers["content-security-policy"].to_str().unwrap().contains("script-src 'self';")
    );
    service.stop().await;
}
