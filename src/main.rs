mod cli;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;

/// Those that people bring another engine's flags to.
const MODEL_COMMANDS: [&str; 6] = ["run", "serve", "batch", "show", "pull", "compile"];
/// As clap has it.
const USAGE_STATUS: i32 = 2;

/// Runs an open language model and streams its tokens to any client.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Stream an answer to the terminal, or chat
    Run(cli::run::Args),
    /// Answer OpenAI, Anthropic, Bedrock, SageMaker, TGI, LMI and TorchServe clients, and chat in a browser
    Serve(Box<cli::serve::Args>),
    /// Answer a file of requests, with no server
    Batch(cli::batch::Args),
    /// Fetch models into the cache
    Pull(cli::cache::PullArgs),
    /// List the models in the cache
    #[command(alias = "ls")]
    List(cli::cache::ListArgs),
    /// Remove models from the cache, which other programs share
    Rm(cli::cache::RemoveArgs),
    /// Say what a model can do and how much memory it needs, without fetching its weights
    Show(cli::show::Args),
    /// Pack weights ahead of time, so that a start takes moments
    Compile(cli::compile::Args),
    /// Measure latency, throughput and cost, and say which target to buy
    Bench(Box<cli::bench::Args>),
    /// Rebuild a benchmark's report, or compare several
    Report(cli::report::Args),
    /// Time each task of a step, and predict how busy it keeps any number of --threads
    Trace(cli::trace::Args),
    /// Put a model on a SageMaker endpoint, or update one
    Deploy(Box<cli::deploy::Args>),
    /// List SageMaker endpoints, with their status and hourly cost
    Endpoints(cli::endpoints::ListArgs),
    /// Print the log of a SageMaker endpoint's containers
    Logs(cli::logs::Args),
    /// Print a bearer token, with which OpenAI clients call SageMaker endpoints
    Token(cli::token::Args),
    /// Delete a SageMaker endpoint with all that it runs, or one inference component
    Delete(cli::endpoints::DeleteArgs),
    /// Build the serving container, without Docker
    Image(cli::image::Args),
    /// Be SageMaker on this machine, for notebooks and tests
    Local(cli::local::Args),
    /// Print the text of a captured response stream
    Decode(cli::decode::Args),
    /// Print a shell's completions, as in: source <(tailrace completions bash)
    Completions { shell: Shell },
}

fn main() -> ExitCode {
    // A split checkpoint has a file for each tensor, and a server a socket for each client.
    _ = rlimit::increase_nofile_limit(u64::MAX);
    let command = parse();
    // A server sets up a log of its own.
    if !matches!(command, Command::Serve(_)) {
        tailrace_open::log::show_warnings();
    }
    let result = match command {
        Command::Run(args) => cli::run::main(args),
        Command::Serve(args) => cli::serve::main(*args),
        Command::Batch(args) => cli::batch::main(args),
        Command::Pull(args) => cli::cache::pull(args),
        Command::List(args) => cli::cache::list(args),
        Command::Rm(args) => cli::cache::remove(args),
        Command::Show(args) => cli::show::main(args),
        Command::Bench(args) => cli::bench::main(*args),
        Command::Report(args) => cli::report::main(args),
        Command::Trace(args) => cli::trace::main(args),
        Command::Deploy(args) => cli::block_on(cli::deploy::main(*args)),
        Command::Endpoints(args) => cli::block_on(cli::endpoints::list(args)),
        Command::Logs(args) => cli::block_on(cli::logs::main(args)),
        Command::Token(args) => cli::block_on(cli::token::main(args)),
        Command::Delete(args) => cli::block_on(cli::endpoints::delete(args)),
        Command::Image(args) => cli::block_on(cli::image::main(args)),
        Command::Local(args) => cli::block_on(cli::local::main(args)),
        Command::Decode(args) => cli::decode::main(args),
        Command::Compile(args) => cli::compile::main(args),
        Command::Completions { shell } => completions(shell),
    };
    let code = match result {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read the answer, such as `head`, has had enough.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            tailrace_open::log::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    };
    tailrace_open::log::flush();
    code
}

/// Exits if the command line is wrong, or asks for help.
fn parse() -> Command {
    Command::try_parse().unwrap_or_else(|error| {
        let arguments = Vec::from_iter(std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()));
        let all = Command::command();
        let command = arguments.first().and_then(|name| all.find_subcommand(name));
        // To clap, llama.cpp's `-hf` asks for help.
        let is_unknown =
            error.kind() == clap::error::ErrorKind::UnknownArgument || arguments.iter().any(|it| it.starts_with("-hf"));
        let Some(command) = command.filter(|it| is_unknown && MODEL_COMMANDS.contains(&it.get_name())) else {
            error.exit()
        };
        let is_ours = |flag: &str| {
            command.get_arguments().any(|it| it.get_long().is_some_and(|long| flag.strip_prefix("--") == Some(long)))
        };
        let lines = cli::other_flags::advice(&arguments, is_ours);
        if lines.is_empty() {
            error.exit();
        }
        lines.iter().for_each(|line| tailrace_open::log::note(format_args!("error: {}", cli::printable(line))));
        std::process::exit(USAGE_STATUS)
    })
}

/// Through a buffer, since the generator panics on a closed pipe.
fn completions(shell: Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "tailrace", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
