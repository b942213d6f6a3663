mod cli;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use clap::Parser;

/// Runs an open language model and streams its tokens to any client.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Stream an answer to the terminal, or chat
    Run(cli::run::Args),
    /// Answer SageMaker, OpenAI, TGI, LMI and TorchServe clients
    Serve(cli::serve::Args),
    /// Pack weights ahead of time, so that a start takes moments
    Compile(cli::compile::Args),
    /// Print the text of a captured response stream
    Decode(cli::decode::Args),
}

fn main() -> ExitCode {
    // A split checkpoint has a file for each tensor, and a server a socket for each client.
    _ = rlimit::increase_nofile_limit(u64::MAX);
    let result = match Command::parse() {
        Command::Run(args) => cli::run::main(args),
        Command::Serve(args) => cli::serve::main(args),
        Command::Decode(args) => cli::decode::main(args),
        Command::Compile(args) => cli::compile::main(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read the answer, such as `head`, has had enough.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            cli::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
