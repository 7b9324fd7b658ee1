// Fetches the OpenAPI description, and hands it to Swagger UI along with the key.

async function load() {
  let spec;
  try {
    spec = await (await call("openapi.json")).json();
  } catch (error) {
    if (error.status === 401) askForKey(load);
    else byId("notice").textContent = error.message;
    return;
  }
  if (!window.SwaggerUIBundle) {
    byId("notice").textContent = "Swagger UI did not load from its CDN, so here is the plain description.";
    byId("plain").textContent = JSON.stringify(spec, null, 2);
    return;
  }
  spec.servers = [{ url: new URL(".", location).href }];
  const ui = SwaggerUIBundle({ spec, domNode: byId("swagger"), onComplete: authorize });

  function authorize() {
    if (apiKey) ui.preauthorizeApiKey("apiKey", apiKey);
  }
}

load();
