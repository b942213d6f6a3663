// Keeps the chat over a reload. Pictures would soon fill localStorage, so it is in IndexedDB.

const STORE = "chat";
const KEY = "current";

function settled(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

let database;

async function store(mode) {
  if (!database) {
    const opening = indexedDB.open("tailrace", 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
    database = settled(opening);
  }
  return (await database).transaction(STORE, mode).objectStore(STORE);
}

export async function loadChat() {
  return settled((await store("readonly")).get(KEY));
}

export async function saveChat(chat) {
  const chats = await store("readwrite");
  const request = chats.put(chat, KEY);
  // Without this, a page that is being left would lose the write.
  chats.transaction.commit();
  await settled(request);
}
