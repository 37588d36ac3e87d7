//! Tokens, proxies, and the Hub's reasons for a refusal.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use super::server::{Reply, Server};
use super::stand_in::*;

/// Asks for a model that the Hub does not have, which takes one request.
fn ask(hub: &Hub, variables: &[(&str, &str)]) {
    hub.generate("owner/other", variables).fails_with(&["HTTP 404"]);
}

#[test]
fn the_token_is_chosen_as_python_chooses_it() {
    let hub = Hub::serving(Files::new());
    let sent = |variables: &[(&str, &str)]| {
        ask(&hub, variables);
        hub.log().lines().find_map(|l| Some(l.strip_prefix("authorization: Bearer ")?.to_owned()))
    };
    assert_eq!(sent(&[]), None);
    let elsewhere = hub.home.path().join("elsewhere");
    fs::write(hub.home.path().join("token"), "saved\n").unwrap();
    fs::write(&elsewhere, "\u{feff}moved\r\n").unwrap();
    let path = ("HF_TOKEN_PATH", elsewhere.to_str().unwrap());
    let (given, disabled) = (("HF_TOKEN", "given"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"));
    for (variables, token) in [
        (&[("HF_TOKEN", " ")][..], Some("saved")),
        (&[path], Some("moved")),
        (&[path, given], Some("given")),
        (&[("HUGGING_FACE_HUB_TOKEN", "old")], Some("old")),
        (&[disabled], None),
        (&[disabled, given], None),
    ] {
        assert_eq!(sent(variables).as_deref(), token, "{variables:?}");
    }
    let stderr = hub.generate("owner/other", &[("HF_TOKEN", "secret\nmore")]).exits(2).stderr;
    assert!(stderr.contains("HF_TOKEN") && !stderr.contains("secret"), "{stderr}");
}

#[test]
fn the_token_does_not_follow_a_redirect_to_another_host_or_port() {
    for host in ["127.0.0.1", "localhost"] {
        let hub = Hub::serving(repository());
        let cdn = Server::start(hub.answers());
        hub.state().cdn = cdn.url.replace("127.0.0.1", host);
        hub.works(&[("HF_TOKEN", "secret")]);
        let (ours, theirs) = (hub.log(), cdn.log());
        assert_eq!(ours.matches("Bearer secret").count(), ours.matches(" HTTP/1.1").count());
        assert!(theirs.contains(SHARD) && !theirs.contains("secret"), "{theirs}");
    }
}

#[test]
fn a_refusal_is_shown_in_the_hubs_own_words() {
    let hub = Hub::serving(repository());
    let refusal = |status, code, message| {
        Reply::new(status, "").with("X-Error-Code", code).with("X-Error-Message", message)
    };
    hub.fail_times(1, "/v9", refusal(404, "RevisionNotFound", "Invalid rev id: v9"));
    let stderr = hub.generate("owner/tiny@v9", &[]).exits(2).stderr;
    assert!(stderr.contains("Invalid rev id: v9") && !stderr.contains("TOKEN"), "{stderr}");

    let gated = refusal(403, "GatedRepo", "You are not in the authorized list.");
    hub.fail(move |request| request.path().contains("/resolve/").then(|| gated.clone()));
    hub.generate("owner/tiny", &[]).fails_with(&["authorized list", "gated", "HF_TOKEN"]);
    let stderr = hub.generate("owner/tiny", &[("HF_TOKEN", "t")]).exits(2).stderr;
    assert!(stderr.contains("ask for access") && !stderr.contains("HF_TOKEN"), "{stderr}");

    hub.fail(|_| Some(Reply::new(401, r#"{"error": "Invalid credentials"}"#)));
    hub.generate("owner/tiny", &[("HF_TOKEN", "t")]).fails_with(&["Invalid cred", "not accepted"]);
}

#[test]
fn a_servers_text_stays_text() {
    let hub = Hub::serving(Files::from([("a\x1b[2J.gguf".into(), vec![0])]));
    let is_text = |fragment: &str| {
        let stderr = hub.generate("owner/tiny", &[]).exits(2).stderr;
        let has_control = stderr.trim_end().contains(char::is_control);
        assert!(stderr.contains(fragment) && !has_control && stderr.len() < 1000, "{stderr:?}");
    };
    is_text("no config.json");
    let message = format!(r#"{{"error": "a\u001b[2J\nb{}"}}"#, "c".repeat(2000));
    hub.fail_times(1, "", Reply::new(400, message));
    is_text(r"a\u{1b}[2J\nb");
    hub.fail_times(1, "", Reply::new(200, r#"{"sha": "\u001b[2J", "siblings": []}"#));
    is_text("is not a commit");
}

/// Accepts a SOCKS 5 client that needs no password, whatever address it asks for.
fn socks_handshake(client: &mut TcpStream) {
    let read = |mut client: &TcpStream, count: u8| {
        let mut bytes = vec![0; count.into()];
        client.read_exact(&mut bytes).map(|()| bytes).unwrap()
    };
    read(client, read(client, 2)[1]);
    client.write_all(&[5, 0]).unwrap();
    let is_name = read(client, 4)[3] == 3;
    let address_and_port = if is_name { read(client, 1)[0] + 2 } else { 6 };
    read(client, address_and_port);
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
}

#[test]
fn the_proxy_is_chosen_as_python_chooses_it() {
    let hub = Hub::serving(repository());
    let (web, socks) =
        (Server::start(hub.answers()), Server::with_handshake(socks_handshake, hub.answers()));
    let socks_url = socks.url.replace("http", "socks5");
    let (http, all) = (("http_proxy", &*web.url), ("all_proxy", &*socks_url));
    for (variables, expected) in [
        (&[http][..], &web),
        (&[("HTTP_PROXY", &web.url)], &web),
        (&[("https_proxy", &web.url)], &hub.server),
        (&[all], &socks),
        (&[all, http], &web),
        (&[all, http, ("NO_PROXY", "localhost, 127.0.0.1")], &hub.server),
        (&[all, ("no_proxy", "*")], &hub.server),
        (&[http, ("no_proxy", "localhost")], &web),
    ] {
        ask(&hub, variables);
        assert!(expected.log().contains("owner/other"), "{variables:?}");
    }
    hub.works(&[all]);
    assert_eq!(hub.log() + &web.log(), "");

    let unusable = [("http_proxy", "gopher://me:secret@127.0.0.1")];
    let stderr = hub.generate("owner/other", &unusable).exits(2).stderr;
    assert!(stderr.contains("http_proxy") && !stderr.contains("secret"), "{stderr}");
}
