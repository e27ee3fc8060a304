use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::json;

pub struct Server {
    pub process: Child,
    url: String,
    client: ureq::Agent,
}

impl Server {
    pub fn start(settings: &str, args: &[&str]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_serve-candle"));
        command
            .args(["--port", "0"])
            .args(args)
            .env("TENSOR_POOL", settings)
            .stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let client =
            ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        Self { process, url: line.replace("Listening on ", ""), client }
    }

    /// Returns the response's status and body.
    pub fn post_sentences(&self, sentences: &[String]) -> (u16, String) {
        let request =
            self.client.post(format!("{}/embed", self.url)).content_type("application/json");
        let mut response = request.send(json!({ "sentences": sentences }).to_string()).unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

#[test]
fn request_above_capacity_returns_413_and_later_requests_succeed() {
    let model = crate::inference::create_model_directory();
    let args = ["--model", model.path().to_str().unwrap()];
    let (pooled, unpooled) = (Server::start("budget=33M", &args), Server::start("off", &args));
    let (status, message) = pooled.post_sentences(&vec!["a b c ".repeat(100); 200]);
    assert!(status == 413 && message.contains("needs"), "{status} {message}");

    let sentences = ["a b".to_owned(), "c".into()];
    assert_eq!(pooled.post_sentences(&sentences), (200, unpooled.post_sentences(&sentences).1));
    assert_eq!(pooled.post_sentences(&[]), (200, r#"{"embeddings":[]}"#.into()));
    let mut metrics = pooled.client.get(format!("{}/metrics", pooled.url)).call().unwrap();
    assert!(
        metrics
            .body_mut()
            .read_to_string()
            .unwrap()
            .contains("tensor_pool_busy_bytes{device=\"host\"}")
    );
}
