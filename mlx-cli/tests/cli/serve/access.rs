//! The API key, and what a web page can do.

use serde_json::json;

use super::served::{CHAT, Served, chat, tiny_model};

const ALLOW_ORIGIN: &str = "access-control-allow-origin";

#[test]
fn the_key_comes_from_a_flag_or_the_environment() {
    let model = tiny_model();
    let from_variable =
        Served::start(Served::command(model.path(), "").env("MLX_API_KEY", "sesame"));
    for server in [Served::tiny("--api-key=sesame"), from_variable] {
        let body = chat(json!({})).to_string();
        let post = |key| server.send("POST", CHAT, &[("authorization", key)], &body);
        for wrong in ["Bearer sesam", "Bearer sesame2", "Bearer ", "sesame", "Basic sesame"] {
            assert_eq!(post(wrong).error(401)["code"], "invalid_api_key");
        }
        post("Bearer sesame").ok();
        post("bearer sesame").ok();
        server.get("/v1/models").error(401);
        server.get("/metrics").error(401);
        server.get("/health").ok();
    }
}

#[test]
fn by_default_it_is_on_loopback_and_no_page_can_call_it() {
    let (server, body) = (Served::tiny(""), chat(json!({})).to_string());
    assert!(server.address.starts_with("127.0.0.1:"));
    for origin in ["https://example.com", "null", "http://localhost:3000"] {
        for method in ["POST", "OPTIONS"] {
            let headers = [("origin", origin), ("content-type", "text/plain")];
            let answer = server.send(method, CHAT, &headers, &body);
            answer.error(403);
            assert!(!answer.headers.contains_key(ALLOW_ORIGIN));
        }
    }
    assert_eq!(server.metric("generated_tokens_total"), 0.0);
}

#[test]
fn an_allowed_origin_gets_its_preflight_and_its_errors() {
    let server = Served::tiny("--allow-origin=https://Example.com/ --api-key=sesame");
    let (origin, body) = (("origin", "https://example.com"), chat(json!({})).to_string());
    let asking = ("access-control-request-headers", "authorization");
    let preflight = server.send("OPTIONS", CHAT, &[origin, asking], "");
    assert_eq!(preflight.headers["access-control-allow-headers"], "authorization");
    let key = ("authorization", "Bearer sesame");
    let post = |headers: &[_]| server.send("POST", CHAT, headers, &body);
    for (answer, status) in [(preflight, 200), (post(&[origin, key]), 200), (post(&[origin]), 401)]
    {
        assert_eq!(answer.status, status);
        assert_eq!(answer.headers[ALLOW_ORIGIN], origin.1);
    }
    post(&[("origin", "https://example.com.example"), key]).error(403);

    let answer = Served::tiny("--allow-origin=*").send("GET", "/health", &[origin], "");
    assert_eq!(answer.headers[ALLOW_ORIGIN], origin.1);
}

#[test]
fn on_loopback_it_answers_only_to_known_names() {
    let server = Served::tiny("--allow-host=proxy.example");
    let status = |host| server.send("GET", "/v1/models", &[("host", host)], "").status;
    assert_eq!(["localhost:1", "LOCALHOST", "[::1]:1", "proxy.example:1"].map(status), [200; 4]);
    assert_eq!(["example.com", "localhost.example", "127.0.0.1.example:1"].map(status), [403; 3]);
}
