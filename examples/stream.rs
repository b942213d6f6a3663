//! Streams a chat answer from any target: a model, a URL or a SageMaker endpoint.
//!
//!     cargo run --release --example stream -- sagemaker://my-endpoint "What is a weir?"

use std::error::Error;
use std::io::Write;

use futures_util::TryStreamExt;
use tailrace::{Event, Message, Options, Prompt, Request};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, target, question] =
        Vec::from_iter(std::env::args()).try_into().map_err(|_| "usage: stream TARGET QUESTION")?;
    let model = tailrace::open(&target, &Options::default())?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let mut events = model.generate(Request::new(Prompt::Chat(vec![Message::new("user", question)]))).await?;
        // A stream that is cut or fails ends with an error, never quietly.
        while let Some(event) = events.try_next().await? {
            if let Event::Piece(piece) = event {
                print!("{}", piece.text);
                std::io::stdout().flush()?;
            }
        }
        println!();
        Ok(())
    })
}
